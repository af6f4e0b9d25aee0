"""Sync through files: the trainer writes `weights/<version>.safetensors`, then announces it in the buffer."""

import asyncio
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rollbook import files
from rollbook.buffer.control import roster, state
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.sync.weights import DamagedWeights, Weights, write_weights

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


class Receiver(Protocol):
    version: int

    async def load(self, weights: Weights) -> None: ...


class Publisher:
    def __init__(self, config: Config, worker: Worker) -> None:
        self._config, self._worker = config, worker
        files.sweep(_folder(config))
        published = worker.storage.read(state.get, state.PUBLISHED)
        try:
            self.version: int | None = _open(config, published).version if published else 0
        except DamagedWeights:
            self.version = None

    def publish(self, module: "torch.nn.Module", version: int, durable: bool = False) -> None:
        """Unless it is the last, a version can be rebuilt from the log, so it need not wait for the disk."""
        if self._config.purpose != "rollouts":  # no explorer wants them
            return
        self._worker.doing = f"publishing version {version}"
        with files.atomic(_path(self._config, version), durable=durable) as partial:
            checksum = write_weights(module, partial)
        needed = self._worker.storage.write(roster.announce, {"version": version, "checksum": checksum})
        self.version = version
        for path in set(_folder(self._config).glob("*.safetensors")) - {_path(self._config, each) for each in needed}:
            path.unlink()


class Subscriber:
    def __init__(self, config: Config, worker: Worker) -> None:
        self._config, self._worker = config, worker
        self._loaded: dict[str, int] | None = None
        self._damage = ""

    async def follow(self, published: dict[str, int] | None, receiver: Receiver) -> bool:
        """Bring `receiver` up to the newest weights. False means that they are damaged, until published again."""
        if published is None or published == self._loaded:
            return True
        worker = self._worker
        worker.doing = f"loading version {published['version']}"
        pinned = await worker.write(roster.pin_published, worker.id, durable=False)
        try:
            await receiver.load(await asyncio.to_thread(_open, self._config, pinned or published))
        except DamagedWeights as error:
            if str(error) != self._damage:
                log.warning("%s. A trainer publishes it again when it starts; run_dir must be shared with it", error)
            self._damage = str(error)
            await asyncio.sleep(1)
            return False
        finally:
            await worker.write(roster.unpin, worker.id, durable=False)
        self._loaded = pinned
        return True


def _folder(config: Config) -> Path:
    return config.run_dir / "weights"


def _path(config: Config, version: int) -> Path:
    return _folder(config) / f"{version:06d}.safetensors"


def _open(config: Config, published: dict[str, int]) -> Weights:
    return Weights(_path(config, published["version"]), published["version"], published["checksum"])
