"""The sides as processes of this machine."""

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
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


class ProcessHandle(Protocol):
    def poll(self) -> int | None:
        """The exit code, or minus the signal that ended it."""

    def terminate(self) -> None: ...

    def kill(self) -> None:
        """End it and everything that it started."""


class LaunchBackend(Protocol):
    def start(self, role: str, number: int, worker_id: str) -> Sequence[ProcessHandle]:
        """An explorer's one process, or the trainer's ranks in order."""


class Process:
    """In a session of its own, so that Ctrl-C reaches the launcher alone and the side's children can be found.

    It reads its id and the config from standard input, since the file may be edited, and ends when that closes.
    """

    def __init__(
        self, role: str, worker_id: str, config: Config, variables: Mapping[str, str], output: int | None = None
    ) -> None:
        command = [sys.executable, "-m", "rollbook.cli", COMMANDS[role], "--launched", "--", str(config.run_dir)]
        env = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK} | dict(variables)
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
        self._config, launcher = config, config.launcher
        needed = launcher.explorers * launcher.explorer.gpus
        needed += launcher.ranks if needed and config.trainer.device != "cpu" else 0
        self._gpus = _visible_gpus() if needed else []
        if needed > len(self._gpus):
            raise ConfigError(
                f"The ranks and the explorers need {needed:g} GPUs, but torch sees {len(self._gpus)}. "
                "For them to share, set launcher.explorer.gpus to 0."
            )

    def start(self, role: str, number: int, worker_id: str) -> list[Process]:
        """Ranks take GPUs from the first on, and explorers from the last."""
        launcher = self._config.launcher
        if role == "explorer":
            count = int(launcher.explorer.gpus)
            own = self._gpus[::-1][number * count : (number + 1) * count]
            variables = [{"CUDA_VISIBLE_DEVICES": ",".join(own)} if count else {}]
        else:
            master = "127.0.0.1", free_port("127.0.0.1")
            variables = [of_rank(rank, launcher.ranks, rank, master) for rank in range(launcher.ranks)]
        processes = [Process(role, worker_id, self._config, each) for each in variables]
        log.info("%s: process %s", role, ", ".join(str(each.child.pid) for each in processes))
        return processes


def of_rank(rank: int, size: int, local_rank: int, master: tuple[str, int]) -> dict[str, str]:
    """The variables that torchrun would set."""
    return dict(zip(_OF_A_RANK, map(str, (rank, size, local_rank, *master)), strict=False))


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def _visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))
