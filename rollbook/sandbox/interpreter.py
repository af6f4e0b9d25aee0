"""Talk to a Python interpreter in a sandbox, within limits on time and output.

An interpreter reports that it is ready before it receives any code. A failure up to that point is the sandbox's, and
raises SandboxError. A later one is the program's, so a program cannot avoid a score by breaking its own interpreter.
"""

import functools
import json
import os
import re
import selectors
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, cast

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.sandbox.base import Sandbox, SandboxError, Usage

POLL_SECONDS = 0.05
START_SECONDS = 120.0
MAX_SLOWDOWN = 100  # Waits for a core end in a timeout too, since a program can cause them, as with `os.nice`.
MAX_OUTPUT_BYTES = 2**24
TIME_LIMIT, MEMORY_LIMIT, OUTPUT_LIMIT = "time", "memory", "output"

_GUEST_IMPORT = re.compile(rb"(?m)^from rollbook\.sandbox\.guest\.(\w+) import .*")
# Programs expect `exit` and `quit`. Importing `site` for them would take several milliseconds.
_BOOTSTRAP = """\
import builtins, sys
builtins.exit = builtins.quit = sys.exit
print("ready", flush=True)
exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())), {"__name__": "guest"})
"""


class ProgramEnded(Exception):
    """The program gave no answer, because it exceeded `limit`, or else because it exited."""

    def __init__(self, limit: str | None = None) -> None:
        super().__init__(f"the program exceeded its {limit} limit" if limit else "the program exited")
        self.limit = limit


@dataclass(frozen=True)
class Result:
    """What a program printed in the sandbox, and how it ended."""

    stdout: str  # The program's standard output.
    stderr: str  # The program's standard error.
    exit_code: int | None  # It is None if the program was stopped at a limit.
    limit: str | None = None  # The limit that stopped the program: "time", "memory" or "output".


class Interpreter:
    """A new sandbox that runs one of the programs in `guest/`. Close it to end the sandbox."""

    def __init__(self, sandbox: Sandbox, guest: str) -> None:
        self._sandbox = sandbox
        try:
            self._process = process = sandbox.start(["-c", _BOOTSTRAP])
        except OSError as error:
            raise SandboxError(str(error)) from error
        self._stdin, *outputs = cast(list[IO[bytes]], [process.stdin, process.stdout, process.stderr])
        self.stdout, self.stderr = bytearray(), bytearray()
        self._unsent = memoryview(b"")
        self._selector = selectors.PollSelector()
        for stream, buffer in zip(outputs, (self.stdout, self.stderr), strict=True):
            self._selector.register(stream, selectors.EVENT_READ, buffer)
        os.set_blocking(self._stdin.fileno(), False)
        self._seconds_used = self._seconds_waited = self._unmeasured_seconds = 0.0
        self._usage = Usage(0.0, 0.0, True, False)
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise
        source = _guest_source(guest)
        self.send(b"%d\n%b" % (len(source), source))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._process, self._selector:
            self._sandbox.stop(self._process)

    def reset_clock(self) -> None:
        """Start a new allowance of time. Until then, all waits count toward one `timeout`."""
        self._seconds_used = self._seconds_waited = 0.0

    def send(self, data: bytes) -> None:
        """Queue data for standard input. It is written during the next wait."""
        if not self._unsent:
            self._selector.register(self._stdin, selectors.EVENT_WRITE)
        self._unsent = memoryview(bytes(self._unsent) + data)

    def ask(self, line: bytes, timeout: float) -> bytes:
        """Send a line, and return the next line of output. Raise ProgramEnded if none comes."""
        self.send(line + b"\n")
        self._wait(lambda: b"\n" in self.stdout, timeout)
        answer, _, self.stdout[:] = self.stdout.partition(b"\n")
        return bytes(answer)

    def wait_for_exit(self, timeout: float) -> int:
        """Return the exit code, once all output is read. Raise ProgramEnded at a limit."""
        self._wait(self._has_exited, timeout)
        return self._process.returncode

    def _has_exited(self) -> bool:
        return not self._selector.get_map() and self._process.poll() is not None

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.stdout.endswith(b"ready\n"):
            if self._has_exited() or time.monotonic() > deadline:
                reason = self.stderr.decode(errors="replace").strip()[-1000:]
                raise SandboxError(f"its interpreter did not start: {reason or 'there was no error message'}")
            self._transfer()
        self.stdout.clear()
        self.stderr.clear()

    def _wait(self, is_done: Callable[[], bool], timeout: float) -> None:
        while not is_done():
            if self._has_exited():
                raise ProgramEnded
            self._unmeasured_seconds += self._transfer()
            if len(self.stdout) + len(self.stderr) > MAX_OUTPUT_BYTES:
                raise ProgramEnded(OUTPUT_LIMIT)
            if self._unmeasured_seconds >= POLL_SECONDS:
                self._enforce_limits(timeout)

    def _transfer(self) -> float:
        """Move data through the pipes that are ready, and return the seconds spent waiting for one."""
        began = time.monotonic()
        events = self._selector.select(POLL_SECONDS if self._selector.get_map() else 0.001)
        waited = min(time.monotonic() - began, POLL_SECONDS)  # Any longer, and this process was held up itself.
        for key, _ in events:
            if key.fileobj is self._stdin:
                try:
                    self._unsent = self._unsent[os.write(key.fd, self._unsent) :]
                except BrokenPipeError:
                    self._unsent = memoryview(b"")
                is_open = bool(self._unsent)
            else:
                key.data.extend(chunk := os.read(key.fd, 2**20))
                is_open = bool(chunk)
            if not is_open:
                self._selector.unregister(key.fileobj)
        return waited

    def _enforce_limits(self, timeout: float) -> None:
        """Charge the program for the time that it has computed or slept, but not for its waits for a core."""
        seconds, self._unmeasured_seconds = self._unmeasured_seconds, 0.0
        self._seconds_waited += seconds
        if usage := self._sandbox.usage(self._process):
            if usage.is_over_memory:
                raise ProgramEnded(MEMORY_LIMIT)
            computed = max(usage.cpu_seconds - self._usage.cpu_seconds, 0.0)
            queued = max(usage.queued_seconds - self._usage.queued_seconds, 0.0)
            self._usage = usage
            seconds = computed if usage.is_runnable else max(computed, seconds - queued)
        self._seconds_used += seconds
        if self._seconds_used > timeout or self._seconds_waited > MAX_SLOWDOWN * timeout:
            raise ProgramEnded(TIME_LIMIT)


def run(
    source: str, stdin: str = "", timeout: float = 5.0, sandbox: plugins.Spec | Sandbox = "bubblewrap", setup: str = ""
) -> Result:
    """Run a Python script in a new sandbox. `setup` is code that runs first, in the script's namespace."""
    with Interpreter(open_sandbox(sandbox), "script") as interpreter:
        for text in (setup, source, stdin):
            data = text.encode(errors="replace")
            interpreter.send(b"%d\n%b" % (len(data), data))
        try:
            exit_code, limit = interpreter.wait_for_exit(timeout), None
        except ProgramEnded as ended:
            exit_code, limit = None, ended.limit
    stdout, stderr = (data.decode(errors="replace") for data in (interpreter.stdout, interpreter.stderr))
    return Result(stdout, stderr, exit_code, limit)


def open_sandbox(spec: plugins.Spec | Sandbox) -> Sandbox:
    """Return the sandbox that a config names. The first call tries it, and raises ConfigError if it does not work."""
    return spec if isinstance(spec, Sandbox) else _build_and_try(json.dumps(spec, default=str))


@functools.cache
def _build_and_try(spec_json: str) -> Sandbox:
    spec = json.loads(spec_json)
    sandbox, name = plugins.build("sandbox", spec), plugins.label("sandbox", spec)
    if not isinstance(sandbox, Sandbox):
        raise ConfigError(f"The sandbox {name} must be a subclass of rollbook.sandbox.Sandbox.")
    try:
        result = run("print(input())", "works", START_SECONDS, sandbox)
        if result.stdout != "works\n":
            raise SandboxError(f"a trial program failed: {result.stderr.strip()[-1000:]}")
    except SandboxError as error:
        raise ConfigError(
            f"The sandbox {name} cannot be set up, and Rollbook runs no generated code without one: {error}. "
            "See docs/code.md."
        ) from error
    return sandbox


@functools.cache
def _guest_source(name: str) -> bytes:
    """Return a guest program, with the guest modules that it imports pasted in, since a sandbox has no Rollbook."""
    source = (Path(__file__).parent / "guest" / f"{name}.py").read_bytes()
    return _GUEST_IMPORT.sub(lambda match: _guest_source(match[1].decode()), source)
