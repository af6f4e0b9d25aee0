"""What a sandbox provides: a confined Python interpreter, with pipes to its standard streams."""

import abc
import subprocess
from typing import NamedTuple


class SandboxError(RuntimeError):
    """The sandbox failed, which says nothing about the program in it."""


class Usage(NamedTuple):
    """A measurement of a running sandbox, against which its limits are enforced."""

    cpu_seconds: float  # The CPU time of all the sandbox's processes so far.
    queued_seconds: float  # The time for which its threads have waited for a core.
    is_runnable: bool  # Whether any thread is running, or is waiting for a core or a disk.
    is_over_memory: bool  # Whether it has exceeded its memory limit.


class Sandbox(abc.ABC):
    """Subclass this to run programs in a container or on another machine. Many threads share one instance."""

    @abc.abstractmethod
    def start(self, arguments: list[str]) -> subprocess.Popen[bytes]:
        """Run `python *arguments` in a new sandbox, in an empty and writable folder, with all three streams piped."""

    def stop(self, process: subprocess.Popen[bytes]) -> None:
        """End everything in the sandbox. This is called once for each `start`, even if the process has exited."""
        process.kill()

    def usage(self, process: subprocess.Popen[bytes]) -> Usage | None:
        """Measure a running sandbox. Without a measurement, time limits apply to wall-clock time."""
        return None
