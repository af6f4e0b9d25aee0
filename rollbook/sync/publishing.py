"""The trainer puts a version in a file or offers it for broadcast, and then announces it in the buffer."""

import asyncio
import logging
import os
import time
from typing import Any, Protocol, Self

import torch

from rollbook import files
from rollbook.buffer.control import roster, state
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.sync.broadcast import Sender
from rollbook.sync.checkpoint import WeightFiles
from rollbook.sync.tensors import DamagedWeights, Tensors, checksum, read_tensors
from rollbook.sync.weights import Weights
from rollbook.waiting import Wait

log = logging.getLogger(__name__)


class Source(Protocol):
    device: torch.device

    def weights(self) -> Tensors: ...


class Receiver(Protocol):
    async def load(self, weights: Weights) -> None: ...


class Publisher:
    """`version` is the newest that explorers can get, or None if the one that was announced is lost."""

    def __init__(self, config: Config, worker: Worker, source: Source) -> None:
        self._config, self._worker, self._source = config, worker, source
        self._needed: set[int] = set()  # the newest, and those that explorers were loading when it was announced
        self._seconds: float | None = None
        self._files = WeightFiles(config.run_dir)
        files.sweep(self._files.folder)
        self.version = self._available(worker.storage.read(state.get, state.PUBLISHED))
        host = config.sync.host or os.environ.get("MASTER_ADDR", "127.0.0.1")
        self._sender = Sender(host, source.device) if config.sync.method == "nccl" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._sender:
            self._sender.close()

    def publish(self, version: int, last: bool = False) -> None:
        """The last version outlives the trainer, so it is a durable file. Any other can be rebuilt from the log."""
        if self._config.purpose != "rollouts":  # no explorer wants them
            return
        self._worker.doing, began = f"publishing version {version}", time.monotonic()
        tensors, published = self._source.weights(), dict[str, Any](version=version)
        if self._sender and not last:
            self._sender.offer(version, tensors)
            published |= {"checksum": checksum(tensors), "address": self._sender.address}
        else:
            published["checksum"] = self._files.write(version, tensors, self._needed, durable=last)
        loading = self._worker.storage.write(roster.announce, published)
        previous = () if last or self.version is None else (self.version,)  # which the next may be written over
        self.version, self._needed = version, {version, *(each for each in loading.values() if each is not None)}
        self._files.remove_all_but({*self._needed, *previous})
        if self._sender:
            self._sender.keep(self._needed, loading.keys())
        self._seconds = time.monotonic() - began

    def timings(self) -> dict[str, float]:
        """Metrics of the last sync, for the step that follows it."""
        seconds, self._seconds = self._seconds, None
        if seconds is None:
            return {}
        loading = self._worker.storage.read(state.get, state.LOAD_SECONDS)
        return {"time/publish": seconds} | ({} if loading is None else {"time/load_weights": loading})

    def _available(self, published: dict[str, Any] | None) -> int | None:
        if published is None:
            return 0
        if "address" in published:
            return None
        try:
            read_tensors(self._files.path(published["version"]), published["checksum"])
        except DamagedWeights:
            return None
        return int(published["version"])


class Subscriber:
    def __init__(self, config: Config, worker: Worker) -> None:
        self._files, self._worker = WeightFiles(config.run_dir), worker
        self._loaded: tuple[int, int] | None = None  # the version and its checksum
        self._damage, self._failures = "", 0
        self._wait: Wait | None = None

    async def follow(self, published: dict[str, Any] | None, receiver: Receiver) -> bool:
        """Bring `receiver` up to the newest weights. False means that they cannot be had just now."""
        if published is None or (published["version"], published["checksum"]) == self._loaded:
            return True
        worker, began = self._worker, time.monotonic()
        worker.doing = f"loading version {published['version']}"
        published = await worker.write(roster.pin_published, worker.id, durable=False) or published
        try:
            with self._files.reading(published["version"]):
                await receiver.load(self._locate(published))
            self._loaded = published["version"], published["checksum"]
        except DamagedWeights as error:
            if str(error) != self._damage:
                hint = "sync.host must be an address that explorers reach" if "address" in published else _SHARED
                log.warning("%s. A trainer publishes it again when it starts; %s", error, hint)
            self._loaded, self._damage, self._failures = None, str(error), self._failures + 1
        finally:
            await worker.write(roster.unpin, worker.id, time.monotonic() - began, durable=False)
        if self._loaded:
            self._wait = None
            return True
        self._wait = self._wait or Wait()
        await asyncio.sleep(1 + self._wait.pause(lambda: f"whole weights; {worker.report_on('trainer')}"))
        return False

    def _locate(self, published: dict[str, Any]) -> Weights:
        version = published["version"]
        if "address" in published:
            return Weights(version, address=published["address"], link=f"{self._worker.id}/{self._failures}")
        return Weights(version, {str(self._files.path(version)): published["checksum"]})


_SHARED = "run_dir must be shared with it"
