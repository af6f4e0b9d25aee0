"""Run the workers as processes on this machine. This module also defines what a launch backend must provide."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from rollbook.config import Config
from rollbook.errors import ConfigError

log = logging.getLogger("rollbook")

COMMANDS = {"explorer": "explore", "trainer": "train"}
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


class ProcessHandle(Protocol):
    def poll(self) -> int | None:
        """Return the exit code, the negated signal that ended the process, or None if it is still running."""

    def terminate(self) -> None: ...

    def kill(self) -> None:
        """Kill the process and everything that it started."""


class LaunchBackend(Protocol):
    def start(self, role: str, index: int, worker_id: str) -> Sequence[ProcessHandle]:
        """Start a worker, and return its processes: one for an explorer, or one per rank for the trainer."""


class WorkerProcess:
    """The process of an explorer or of one trainer rank.

    It has its own session, so that Ctrl-C reaches only the launcher and its children can be killed as a group. It reads
    its id and the config from standard input, because the file may be edited, and exits when that pipe closes.
    """

    def __init__(
        self, role: str, worker_id: str, config: Config, variables: Mapping[str, str], output: int | None = None
    ) -> None:
        command = [sys.executable, "-m", "rollbook.cli", COMMANDS[role], "--launched", "--", str(config.run_dir)]
        env = {name: value for name, value in os.environ.items() if name not in _TORCHRUN_VARIABLES} | dict(variables)
        self.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
        )
        assert self.child.stdin
        self.child.stdin.write(f"{worker_id}\n{config.model_dump_json()}\n".encode())
        self.child.stdin.flush()

    def poll(self) -> int | None:
        return self.child.poll()

    def terminate(self) -> None:
        self.child.terminate()

    def kill(self) -> None:
        with self.child:
            self.kill_children()

    def kill_children(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, signal.SIGKILL)


class LocalBackend:
    def __init__(self, config: Config) -> None:
        self._config = config
        launcher = config.launcher
        needed = launcher.explorers * launcher.explorer.gpus
        if needed and config.trainer.device != "cpu":
            needed += launcher.ranks
        self._gpus = _visible_gpus() if needed else []
        if needed > len(self._gpus):
            raise ConfigError(
                f"The ranks and the explorers need {needed:g} GPUs, but torch sees {len(self._gpus)}. "
                "To let them share GPUs, set launcher.explorer.gpus to 0."
            )

    def start(self, role: str, index: int, worker_id: str) -> list[WorkerProcess]:
        """Start a worker. Trainer ranks use GPUs from the first one up, and explorers from the last one down."""
        launcher = self._config.launcher
        if role == "explorer":
            gpu_count = int(launcher.explorer.gpus)
            gpus = self._gpus[::-1][index * gpu_count : (index + 1) * gpu_count]
            environments = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpu_count else {}]
        else:
            master = "127.0.0.1", free_port("127.0.0.1")
            environments = [torchrun_variables(rank, launcher.ranks, rank, master) for rank in range(launcher.ranks)]
        processes = [WorkerProcess(role, worker_id, self._config, variables) for variables in environments]
        log.info("Started the %s as process %s", role, ", ".join(str(process.child.pid) for process in processes))
        return processes


def torchrun_variables(rank: int, world_size: int, local_rank: int, master: tuple[str, int]) -> dict[str, str]:
    """Return the environment variables that torchrun would set for one rank."""
    return dict(zip(_TORCHRUN_VARIABLES, map(str, (rank, world_size, local_rank, *master)), strict=False))


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def _visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))
