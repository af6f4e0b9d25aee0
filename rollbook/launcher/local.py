"""Run the workers as processes on this machine. This module also defines what a launch backend must provide."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from rollbook import plugins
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


class LocalProcess(ProcessHandle, Protocol):
    pid: int


StartProcess = Callable[[str, str, Config, Mapping[str, str]], LocalProcess]  # It takes `WorkerProcess`'s arguments.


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
        command, env = worker_command(role, config), worker_environment(variables)
        self.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
        )
        self.pid = self.child.pid
        assert self.child.stdin
        self.child.stdin.write(worker_input(worker_id, config))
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
    def __init__(self, config: Config, start_process: StartProcess = WorkerProcess) -> None:
        self._config = config
        self._start_process = start_process
        self._explorer_gpus = _assign_explorer_gpus(config)

    def start(self, role: str, index: int, worker_id: str) -> list[LocalProcess]:
        launcher = self._config.launcher
        if role == "explorer":
            gpus = self._explorer_gpus[index]
            environments = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}]
        else:
            master = "127.0.0.1", free_port("127.0.0.1")
            environments = [torchrun_variables(rank, launcher.ranks, rank, master) for rank in range(launcher.ranks)]
        common = {}
        if threads := (launcher.explorer if role == "explorer" else launcher.trainer).threads:
            common["OMP_NUM_THREADS"] = str(threads)
        if not self._config.sync.host:  # No other machine takes part, and NCCL would listen on an outside interface.
            common["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        processes = [
            self._start_process(role, worker_id, self._config, variables | common) for variables in environments
        ]
        log.info("Started the %s as process %s", role, ", ".join(str(process.pid) for process in processes))
        return processes


def worker_command(role: str, config: Config) -> list[str]:
    return [sys.executable, "-m", "rollbook.cli", COMMANDS[role], "--launched", "--", str(config.run_dir)]


def worker_input(worker_id: str, config: Config) -> bytes:
    return f"{worker_id}\n{config.model_dump_json()}\n".encode()


def worker_environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _TORCHRUN_VARIABLES} | dict(variables)


def torchrun_variables(rank: int, world_size: int, local_rank: int, master: tuple[str, int]) -> dict[str, str]:
    """Return the environment variables that torchrun would set for one rank."""
    return dict(zip(_TORCHRUN_VARIABLES, map(str, (rank, world_size, local_rank, *master)), strict=False))


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def _assign_explorer_gpus(config: Config) -> list[list[str]]:
    """Return the GPUs that each explorer may see. An empty list leaves it all of them, to share with the trainer.

    The trainer's ranks take consecutive GPUs from `trainer.device` up, and the explorers take the rest from the top.
    """
    launcher, engine_gpus = config.launcher, config.explorer.engine_gpus()
    reserved = int(launcher.explorer.gpus)
    if not reserved and not launcher.trainer.gpus:
        return [[]] * launcher.explorers
    if 0 < reserved < engine_gpus:
        raise ConfigError(f"vLLM is spread over {engine_gpus} GPUs, but launcher.explorer.gpus is {reserved}.")
    visible = _visible_gpus()
    first_rank = int(config.trainer.device.partition(":")[2] or 0)
    ranks = 0 if config.trainer.device == "cpu" else launcher.ranks
    others = (visible[:first_rank] + visible[first_rank + ranks :])[::-1]
    has_server = plugins.split("engine", config.explorer.engine)[1].get("url")
    needs_no_gpu = config.purpose != "rollouts" or config.explorer.device == "cpu" or has_server
    needed = ranks + (launcher.explorers * reserved or (0 if needs_no_gpu else engine_gpus))
    if needed > len(visible):
        raise ConfigError(
            f"The ranks and the explorers need {needed} GPUs, but torch sees {len(visible)}. "
            "To let them share GPUs, set launcher.explorer.gpus and launcher.trainer.gpus to 0."
        )
    if not reserved:
        return [others] * launcher.explorers
    return [others[index * reserved : (index + 1) * reserved] for index in range(launcher.explorers)]


def _visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))
