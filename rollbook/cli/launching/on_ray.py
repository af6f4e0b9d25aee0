"""The sides as Ray actors. Each actor holds its resources and keeps one process, the same that a laptop would run."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollbook import shipping
from rollbook.cli.launching import cluster
from rollbook.cli.launching.local import Process, free_port, of_rank
from rollbook.config import Config
from rollbook.hosting import RAY_ADDRESS
from rollbook.waiting import Wait

log = logging.getLogger("rollbook")


@contextmanager
def on_ray(config: Config, counts: Mapping[str, int]) -> Iterator["OnRay"]:
    """Actors and placement groups belong to this process, so Ray frees them however it ends."""
    files = shipping.collect(config)
    cluster.connect(config.launcher.address)
    try:
        yield OnRay(config, counts, files, cluster.check(config, counts))
    finally:
        ray.shutdown()


class OnRay:
    def __init__(self, config: Config, counts: Mapping[str, int], files: shipping.Files, pin: dict[str, float]) -> None:
        """The trainer's ranks are placed together or not at all. Each explorer has a group of its own."""
        self._config, self._files, self._groups = config, ray.put(files), {}
        for role in sorted(counts, reverse=True):  # the trainer first, while whole machines are free
            asked = getattr(config.launcher, role)
            bundle = {"CPU": max(asked.cpus, 0.001), "GPU": asked.gpus} | pin
            size = config.launcher.ranks if role == "trainer" else 1
            for number in range(counts[role]):
                self._groups[role, number] = ray.util.placement_group([bundle] * size, "PACK")

    def start(self, role: str, number: int, worker_id: str) -> list["_Actor"]:
        group, asked = self._groups[role, number], getattr(self._config.launcher, role)
        keepers = [
            ray.remote(Keeper)
            .options(
                num_cpus=asked.cpus,
                num_gpus=asked.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            )
            .remote()
            for index in range(group.bundle_count)
        ]
        master, started = keepers[0].free_address.remote(), []
        for rank, keeper in enumerate(keepers):
            starting = keeper.start.remote(role, worker_id, self._config, self._files, rank, len(keepers), master)
            name = f"trainer's rank {rank}" if role == "trainer" else f"explorer {number}"
            started.append(_Actor(keeper, starting, f"{name} ({asked.cpus:g} CPUs, {asked.gpus:g} GPUs)"))
        return started


class _Actor:
    """No call blocks, since Ray may be waiting for a machine."""

    def __init__(self, keeper: Any, starting: Any, name: str) -> None:
        self._keeper, self._asked, self._name = keeper, starting, name
        self._code: int | None = None
        self._wait: Wait | None = Wait()  # until it has started

    def poll(self) -> int | None:
        if self._code is not None:
            return self._code
        if not ray.wait([self._asked], timeout=0)[0]:
            if self._wait:
                self._wait.pause(lambda: f"Ray to place the {self._name}. {cluster.describe()}")
            return None
        try:
            answer = ray.get(self._asked)
        except ray.exceptions.RayError as error:
            log.warning("Ray has lost the %s: %s", self._name, str(error).strip().splitlines()[-1])
            self._code = -signal.SIGKILL
            return self._code
        if self._wait:
            log.info("%s: %s", self._name, answer)
        else:
            self._code, output = answer
            sys.stderr.write(output)
        self._asked, self._wait = self._keeper.poll.remote(), None
        return self._code

    def terminate(self) -> None:
        if self._wait and self._code is None:
            self._code = -signal.SIGTERM
        self._keeper.terminate.remote()

    def kill(self) -> None:
        ray.kill(self._keeper)


class Keeper:
    """The actor. Its process ends with it, and with everything that the process has started."""

    def free_address(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        return host, free_port(host)

    def start(
        self, role: str, worker_id: str, config: Config, files: shipping.Files, rank: int, size: int, master: Any
    ) -> str:
        context = ray.get_runtime_context()
        variables = shipping.unpack(files) | {RAY_ADDRESS: context.gcs_address}
        variables |= of_rank(rank, size, 0, master) if role == "trainer" else {}
        if not ray.get_gpu_ids():
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if os.path.isdir(files.folder):
            os.chdir(files.folder)
        self._process = Process(role, worker_id, config, variables, subprocess.PIPE)
        self._lines: list[bytes] = []
        self._readers = [
            threading.Thread(target=self._read, args=(pipe,), daemon=True)
            for pipe in (self._process.child.stdout, self._process.child.stderr)
        ]
        for reader in self._readers:
            reader.start()
        return f"process {self._process.child.pid} on {ray.util.get_node_ip_address()}"

    def poll(self) -> tuple[int | None, str]:
        """The exit code, and what the process has printed since the last call."""
        if (code := self._process.poll()) is not None:
            self._process.kill_children()
            for reader in self._readers:
                reader.join(2)
        lines = self._lines[: len(self._lines)]
        del self._lines[: len(lines)]
        return code, b"".join(lines).decode(errors="replace")

    def terminate(self) -> None:
        self._process.terminate()

    def _read(self, pipe: Iterator[bytes]) -> None:
        for line in pipe:
            self._lines.append(line)
