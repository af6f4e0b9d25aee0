"""Run the workers on Ray. Each actor reserves resources and starts the same process that the local backend would.

Before anything starts, the cluster is checked, and a config that cannot work on it is rejected.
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
from rollbook.launcher.local import WorkerProcess, free_port, torchrun_variables
from rollbook.utils.polling import Poller
from rollbook.utils.subprocess_worker import RAY_ADDRESS_VARIABLE

log = logging.getLogger("rollbook")

PROBE_TIMEOUT = 120.0


@contextmanager
def ray_backend(config: Config, counts: Mapping[str, int]) -> Iterator["RayBackend"]:
    """Connect to Ray or start it. This process owns the actors and placement groups, so they end when it does."""
    files = plugin_files.collect(config)
    _connect(config.launcher.address)
    try:
        _check_resources(config, counts.get("explorer", 0))
        yield RayBackend(config, counts, files, _check_nodes(config))
    finally:
        ray.shutdown()


class RayBackend:
    """Starts workers as Ray actors. The trainer's ranks share one placement group, and each explorer has its own."""

    def __init__(
        self,
        config: Config,
        counts: Mapping[str, int],
        files: plugin_files.PluginFiles,
        node_resources: dict[str, float],
    ) -> None:
        self._config = config
        self._files = ray.put(files)
        self._placement_groups = {}
        for role in sorted(counts, reverse=True):  # The trainer goes first, while whole machines are still free.
            resources = getattr(config.launcher, role)
            bundle = {"CPU": max(resources.cpus, 0.001), "GPU": resources.gpus} | node_resources
            size = config.launcher.ranks if role == "trainer" else 1
            for index in range(counts[role]):
                self._placement_groups[role, index] = ray.util.placement_group([bundle] * size, "PACK")

    def start(self, role: str, index: int, worker_id: str) -> list["RemoteProcess"]:
        group = self._placement_groups[role, index]
        resources = getattr(self._config.launcher, role)
        actors = []
        for bundle in range(group.bundle_count):
            placement = PlacementGroupSchedulingStrategy(group, bundle)
            options = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "scheduling_strategy": placement}
            actors.append(ray.remote(ProcessActor).options(**options).remote())
        master = actors[0].free_address.remote()
        processes = []
        for rank, actor in enumerate(actors):
            start_call = actor.start.remote(role, worker_id, self._config, self._files, rank, len(actors), master)
            name = f"trainer's rank {rank}" if role == "trainer" else f"explorer {index}"
            processes.append(
                RemoteProcess(actor, start_call, f"{name} ({resources.cpus:g} CPUs, {resources.gpus:g} GPUs)")
            )
        return processes


class RemoteProcess:
    """The launcher's handle on a `ProcessActor`. No method blocks, because Ray may be waiting for a free machine."""

    def __init__(self, actor: "ray.actor.ActorHandle", start_call: "ray.ObjectRef", name: str) -> None:
        self._actor = actor
        self._pending_call = start_call
        self._name = name
        self._exit_code: int | None = None
        self._started = False
        self._poller = Poller()

    def poll(self) -> int | None:
        if self._exit_code is not None:
            return self._exit_code
        ready, _ = ray.wait([self._pending_call], timeout=0)
        if not ready:
            if not self._started:
                self._poller.next_delay(lambda: f"Ray to place the {self._name}. {_describe_free_resources()}")
            return None
        try:
            result = ray.get(self._pending_call)
        except ray.exceptions.RayError as error:
            log.warning("Ray has lost the %s: %s", self._name, str(error).strip().splitlines()[-1])
            self._exit_code = -signal.SIGKILL
            return self._exit_code
        if self._started:
            self._exit_code, output = result
            sys.stderr.write(output)
        else:
            self._started = True
            log.info("Started the %s as %s", self._name, result)
        self._pending_call = self._actor.poll.remote()
        return self._exit_code

    def terminate(self) -> None:
        if not self._started and self._exit_code is None:
            self._exit_code = -signal.SIGTERM
        self._actor.terminate.remote()

    def kill(self) -> None:
        ray.kill(self._actor)


class ProcessActor:
    """The Ray actor that runs one worker process. If the actor dies, so do the process and all its children."""

    def free_address(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        return host, free_port(host)

    def start(
        self,
        role: str,
        worker_id: str,
        config: Config,
        files: plugin_files.PluginFiles,
        rank: int,
        world_size: int,
        master: tuple[str, int],
    ) -> str:
        """Start the process, and return its id and host for the log."""
        variables = plugin_files.unpack(files) | {RAY_ADDRESS_VARIABLE: ray.get_runtime_context().gcs_address}
        if role == "trainer":
            variables |= torchrun_variables(rank, world_size, 0, master)
        if not ray.get_gpu_ids():
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if os.path.isdir(files.working_dir):
            os.chdir(files.working_dir)
        self._process = WorkerProcess(role, worker_id, config, variables, subprocess.PIPE)
        self._lines: list[bytes] = []
        pipes = self._process.child.stdout, self._process.child.stderr
        self._readers = [threading.Thread(target=self._read, args=(pipe,), daemon=True) for pipe in pipes]
        for reader in self._readers:
            reader.start()
        return f"process {self._process.child.pid} on {ray.util.get_node_ip_address()}"

    def poll(self) -> tuple[int | None, str]:
        """Return the process's exit code, or None if it is running, and what it has printed since the last call."""
        if (exit_code := self._process.poll()) is not None:
            self._process.kill_children()
            for reader in self._readers:
                reader.join(2)
        lines = self._lines.copy()
        del self._lines[: len(lines)]  # The readers may have added more in between.
        return exit_code, b"".join(lines).decode(errors="replace")

    def terminate(self) -> None:
        self._process.terminate()

    def _read(self, pipe: Iterator[bytes]) -> None:
        for line in pipe:
            self._lines.append(line)


def _connect(address: str | None) -> None:
    options = {"log_to_driver": True, "logging_level": "ERROR"}
    if address is None:
        options |= {"include_dashboard": False, "object_store_memory": 2**28, "_node_ip_address": "127.0.0.1"}
    elif "://" in address:
        raise ConfigError("Run this on a machine of the cluster. Set launcher.address to auto or the head's HOST:PORT.")
    try:
        ray.init(address or "local", **options)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"Cannot reach Ray at launcher.address '{address}': {error}") from error


def _describe_free_resources() -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    amounts = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))
    return f"The cluster has {' and '.join(amounts)} free"


def _check_resources(config: Config, explorers: int) -> None:
    """Check that Ray has enough CPUs and GPUs. An existing cluster may grow, so there a shortage is only a warning."""
    launcher = config.launcher
    rewards = config.explorer.rewards() + ([] if config.evaluation.reward is None else config.evaluator().rewards())
    reward_workers = explorers * sum(options.workers for _, options in rewards)
    requests = [(explorers, launcher.explorer), (launcher.ranks, launcher.trainer), (reward_workers, launcher.judge)]
    needed = {
        "CPU": sum(count * resources.cpus for count, resources in requests),
        "GPU": sum(count * resources.gpus for count, resources in requests),
    }
    total = ray.cluster_resources()
    for kind, amount in needed.items():
        if amount > total.get(kind, 0):
            shortage = f"The launcher's settings need {amount:g} {kind}s, but Ray has {total.get(kind, 0):g}."
            if launcher.address is None:
                raise ConfigError(shortage)
            log.warning("%s The run waits for more.", shortage)
    if total.get("GPU") and not needed["GPU"]:
        log.warning("No GPU will be used. To use one, set launcher.explorer.gpus and launcher.trainer.gpus.")


def _check_nodes(config: Config) -> dict[str, float]:
    """Check that the config works on every node. Return the Ray resources that pin it to this one, if it needs that."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if reason := _single_machine_reason(config):
        local_addresses = {entry.address for interface in psutil.net_if_addrs().values() for entry in interface}
        if len(nodes) != 1 or nodes[0]["NodeManagerAddress"] not in local_addresses:
            raise ConfigError(
                f"This config cannot work across the cluster's machines: {reason}. "
                "Set buffer.url to a PostgreSQL database that they can all reach."
            )
        return {f"node:{nodes[0]['NodeManagerAddress']}": 0.001}
    with tempfile.NamedTemporaryFile(dir=config.run_dir, prefix=".probe-") as marker:
        _probe_nodes(nodes, config, Path(marker.name))
    return {}


def _single_machine_reason(config: Config) -> str | None:
    """Return why the buffer works on only one machine, or None if several machines can share it."""
    name, options = plugins.split("storage", config.buffer.storage)
    if name == "sql" and scheme_of(config.buffer.url or "sqlite://") == "sqlite":
        return "its buffer is an SQLite file, whose locks hold on one machine only"
    if name == "file":
        return "the file buffer's index is an SQLite file, whose locks hold on one machine only"
    if name == "queue" and not options.get("ray_address"):
        return "its queue is in this process's memory, since buffer.storage has no ray_address"
    return None


def _probe_nodes(nodes: list[dict[str, Any]], config: Config, marker: Path) -> None:
    calls = {}
    for node in nodes:
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        probe = ray.remote(_problems_on_this_node).options(num_cpus=0, scheduling_strategy=placement)
        calls[node["NodeManagerAddress"]] = probe.remote(version("rollbook"), config, marker)
    for host, call in calls.items():
        try:
            problems = ray.get(call, timeout=PROBE_TIMEOUT)
        except (ray.exceptions.RayError, TimeoutError) as error:
            problems = [f"it cannot run Rollbook, which must be installed there ({str(error).splitlines()[-1]})"]
        if problems:
            raise ConfigError(f"This config cannot work on the cluster's machine {host}: {'; '.join(problems)}.")


def _problems_on_this_node(launcher_version: str, config: Config, marker: Path) -> list[str]:
    """List what would keep the run from working on this node. `marker` is a file that the launcher put in run_dir."""
    problems = []
    if version("rollbook") != launcher_version:
        problems.append(f"it has Rollbook {version('rollbook')}, but this machine has {launcher_version}")
    if not marker.exists():
        problems.append(f"it does not see this machine's {config.run_dir}, so put run_dir on a shared file system")
    datasets = [*config.train_sets(), *config.eval_sets(), config.trainer.expert]
    inputs = [config.model.path, config.model.chat_template, *(dataset.path for dataset in datasets if dataset)]
    for path in map(str, inputs):
        if path.startswith("/") and not os.path.exists(path):  # Local paths are absolute, unlike Hugging Face names.
            problems.append(f"it has no {path}")
    if scheme_of(config.buffer.url or "").startswith("postgres"):
        try:
            connect(config.buffer.url or "").close()
        except Exception as error:
            problems.append(f"it cannot open buffer.url, which must name a host that every machine reaches: {error}")
    return problems
