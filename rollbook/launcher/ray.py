"""The sides as Ray actors. Each actor holds its resources and keeps one process, the same that a laptop would run.

Reach a Ray cluster, and refuse a config that cannot work on it.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rollbook import plugins
from rollbook.buffer.storages import connect, scheme_of
from rollbook.config import Config, plugin_files
from rollbook.errors import ConfigError
from rollbook.launcher.local import Process, free_port, of_rank
from rollbook.utils.polling import Poller
from rollbook.utils.subprocess_worker import RAY_ADDRESS

log = logging.getLogger("rollbook")

PROBE_TIMEOUT = 120.0


def connect_to_cluster(address: str | None) -> None:
    options = {"log_to_driver": True, "logging_level": "ERROR"}
    if address is None:
        options |= {"include_dashboard": False, "object_store_memory": 2**28, "_node_ip_address": "127.0.0.1"}
    elif "://" in address:
        raise ConfigError(
            "Run this on a machine of the cluster, with launcher.address as auto or as the head's HOST:PORT."
        )
    try:
        ray.init(address or "local", **options)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"Cannot reach Ray at launcher.address '{address}': {error}") from error


def check_cluster(config: Config, counts: Mapping[str, int]) -> dict[str, float]:
    """Return the resources that keep the sides on this machine, if the config needs that."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    _check_resources(config, counts)
    if obstacle := _bound_to_one_machine(config):
        here = {each.address for own in psutil.net_if_addrs().values() for each in own}
        if len(nodes) != 1 or nodes[0]["NodeManagerAddress"] not in here:
            raise ConfigError(
                f"This config cannot work across the cluster's machines: {obstacle}. "
                "Set buffer.url to a PostgreSQL database that they all reach."
            )
        return {f"node:{nodes[0]['NodeManagerAddress']}": 0.001}
    with tempfile.NamedTemporaryFile(dir=config.run_dir, prefix=".probe-") as marker:
        _probe(nodes, config, Path(marker.name))
    return {}


def describe_free_resources() -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    shares = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))
    return f"Free in the cluster: {' and '.join(shares)}"


def _check_resources(config: Config, counts: Mapping[str, int]) -> None:
    """A running cluster may grow, so only one that was started for this run can be too small."""
    launcher, total, explorers = config.launcher, ray.cluster_resources(), counts.get("explorer", 0)
    rewards = config.explorer.rewards() + ([] if config.evaluation.reward is None else config.evaluator().rewards())
    judges = explorers * sum(judging.workers for _, judging in rewards)
    asked = [(explorers, launcher.explorer), (launcher.ranks, launcher.trainer), (judges, launcher.judge)]
    needed = {"CPU": sum(n * each.cpus for n, each in asked), "GPU": sum(n * each.gpus for n, each in asked)}
    for kind, count in needed.items():
        if count > total.get(kind, 0):
            shortage = f"The launcher's settings need {count:g} {kind}s, but Ray has {total.get(kind, 0):g}"
            if launcher.address is None:
                raise ConfigError(f"{shortage}.")
            log.warning("%s. The run waits for more", shortage)
    if total.get("GPU") and not needed["GPU"]:
        log.warning("no GPU will be used: set launcher.explorer.gpus and launcher.trainer.gpus")


def _bound_to_one_machine(config: Config) -> str | None:
    name, options = plugins.split("storage", config.buffer.storage)
    if name == "sql" and scheme_of(config.buffer.url or "sqlite://") == "sqlite":
        return "its buffer is an SQLite file, whose locks hold on one machine only"
    if name == "file":
        return "the file buffer's index is an SQLite file, whose locks hold on one machine only"
    if name == "queue" and not options.get("ray_address"):
        return "its queue is in this process's memory, since buffer.storage has no ray_address"
    return None


def _probe(nodes: list[dict[str, Any]], config: Config, marker: Path) -> None:
    arguments = (version("rollbook"), config, marker)
    asked = {
        node["NodeManagerAddress"]: ray.remote(_obstacles)
        .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
        .remote(*arguments)
        for node in nodes
    }
    for host, answer in asked.items():
        try:
            obstacles = ray.get(answer, timeout=PROBE_TIMEOUT)
        except (ray.exceptions.RayError, TimeoutError) as error:
            obstacles = [f"it cannot run Rollbook, which must be installed there ({str(error).splitlines()[-1]})"]
        if obstacles:
            raise ConfigError(f"This config cannot work on the cluster's machine {host}: {'; '.join(obstacles)}.")


def _obstacles(release: str, config: Config, marker: Path) -> list[str]:
    """Runs on each machine."""
    found = []
    if version("rollbook") != release:
        found.append(f"it has Rollbook {version('rollbook')}, and this one {release}")
    if not marker.exists():
        found.append(f"it does not see this machine's {config.run_dir}, so put run_dir on a shared file system")
    found += [f"it has no {path}" for path in _inputs(config) if not os.path.exists(path)]
    if scheme_of(config.buffer.url or "").startswith("postgres"):
        try:
            connect(config.buffer.url or "").close()
        except Exception as error:
            found.append(f"it cannot open buffer.url, which must name a host that every machine reaches: {error}")
    return found


def _inputs(config: Config) -> Iterator[str]:
    """The config's own paths, which are absolute."""
    sets = [*config.train_sets(), *config.eval_sets(), config.trainer.expert]
    named = [config.model.path, config.model.chat_template, *(each.path for each in sets if each)]
    return (str(each) for each in named if str(each).startswith("/"))


@contextmanager
def ray_backend(config: Config, counts: Mapping[str, int]) -> Iterator["RayBackend"]:
    """Actors and placement groups belong to this process, so Ray frees them however it ends."""
    files = plugin_files.collect(config)
    connect_to_cluster(config.launcher.address)
    try:
        yield RayBackend(config, counts, files, check_cluster(config, counts))
    finally:
        ray.shutdown()


class RayBackend:
    def __init__(
        self, config: Config, counts: Mapping[str, int], files: plugin_files.Files, pin: dict[str, float]
    ) -> None:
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
            ray.remote(ProcessActor)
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
        self._wait: Poller | None = Poller()  # until it has started

    def poll(self) -> int | None:
        if self._code is not None:
            return self._code
        if not ray.wait([self._asked], timeout=0)[0]:
            if self._wait:
                self._wait.pause(lambda: f"Ray to place the {self._name}. {describe_free_resources()}")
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


class ProcessActor:
    """The actor. Its process ends with it, and with everything that the process has started."""

    def free_address(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        return host, free_port(host)

    def start(
        self, role: str, worker_id: str, config: Config, files: plugin_files.Files, rank: int, size: int, master: Any
    ) -> str:
        context = ray.get_runtime_context()
        variables = plugin_files.unpack(files) | {RAY_ADDRESS: context.gcs_address}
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
