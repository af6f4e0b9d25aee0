"""Reach a Ray cluster, and refuse a config that cannot work on it."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollbook import plugins
from rollbook.buffer.storages import scheme_of
from rollbook.config import Config
from rollbook.errors import ConfigError

log = logging.getLogger("rollbook")

PROBE_TIMEOUT = 120.0


def connect(address: str | None) -> None:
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


def check(config: Config, counts: Mapping[str, int]) -> dict[str, float]:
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


def describe() -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    shares = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))
    return f"Free in the cluster: {' and '.join(shares)}"


def _check_resources(config: Config, counts: Mapping[str, int]) -> None:
    """A running cluster may grow, so only one that was started for this run can be too small."""
    launcher, total, explorers = config.launcher, ray.cluster_resources(), counts.get("explorer", 0)
    rewards = config.explorer.judges() + ([] if config.evaluation.reward is None else config.evaluator().judges())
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
        from rollbook.buffer.storages import connect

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
