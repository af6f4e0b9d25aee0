"""An explorer loads the version that the trainer has announced, by whichever way it was published."""

import asyncio
import logging
import time
from typing import Any, Protocol

from rollbook.buffer.schema import workers
from rollbook.buffer.storages.database import Database
from rollbook.config import Config
from rollbook.coordinator import run_state
from rollbook.coordinator.doorbell import Doorbell
from rollbook.coordinator.workers import Worker
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync.file_transport import WeightFiles
from rollbook.sync.publisher import UNREADABLE_OFFER, Announcement
from rollbook.sync.weights import WeightsRef
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RETRY_AFTER = 1.0  # seconds, unless the trainer announces other weights first


class Receiver(Protocol):
    async def load(self, weights: WeightsRef) -> None: ...


class Subscriber:
    """The trainer rings `doorbell` when it has announced a version."""

    def __init__(self, config: Config, worker: Worker) -> None:
        self._files, self._worker = WeightFiles(config.run_dir), worker
        self._loaded: tuple[int, str | int] | None = None  # the version and its checksum
        self._damage, self._failures = "", 0
        self._wait: Poller | None = None
        self.doorbell = Doorbell(worker.id)

    def is_behind(self, published: Announcement | None) -> bool:
        return published is not None and (published["version"], published["checksum"]) != self._loaded

    async def follow(self, published: Announcement | None, receiver: Receiver) -> bool:
        """Bring `receiver` up to the newest weights. False means that they cannot be had just now."""
        if published is None or not self.is_behind(published):
            return True
        worker, began = self._worker, time.monotonic()
        worker.doing = f"loading version {published['version']}"
        published = await worker.write(pin_published, worker.id, durable=False) or published
        try:
            with self._files.reading(published["version"]):
                await receiver.load(self._locate(published))
            self._loaded, self._wait = (published["version"], published["checksum"]), None
        except WeightLoadError as error:
            await self._report(published, str(error))
            self._loaded, self._damage, self._failures = None, str(error), self._failures + 1
        finally:
            await worker.write(unpin, worker.id, time.monotonic() - began, durable=False)
        return self._loaded is not None

    async def pause(self) -> None:
        """Wait after a failure, until it is worth trying again."""

        def notice() -> str:
            return f"the trainer to publish readable weights ({self._damage}); {self._worker.report_on('trainer')}"

        self._wait = self._wait or Poller()
        await self.doorbell.interrupt(asyncio.sleep(RETRY_AFTER + self._wait.pause(notice)))

    async def _report(self, published: Announcement, cause: str) -> None:
        if "offer" in published:  # Only the trainer can tell a fault from an offer that it has just replaced.
            report = {"offer": published["offer"], "cause": cause}
            await self._worker.write(run_state.put, UNREADABLE_OFFER, report, durable=False)
            log.debug("version %d: %s", published["version"], cause)
        elif cause != self._damage:
            is_broadcast = "address" in published
            hint = (
                "sync.host must be an address that explorers reach"
                if is_broadcast
                else "run_dir must be shared with it"
            )
            log.warning("%s. A trainer publishes it again when it starts; %s", cause, hint)

    def _locate(self, published: Announcement) -> WeightsRef:
        version, checksum = published["version"], published["checksum"]
        if "address" in published:
            link = f"{self._worker.id}/{self._failures}"
            return WeightsRef(version, address=published["address"], link=link, checksum=checksum)
        if "offer" in published:
            return WeightsRef(
                version, shared_in=str(self._files.folder), offer_id=published["offer"], checksum=checksum
            )
        return WeightsRef(version, {str(self._files.path(version)): checksum})


def pin_published(db: Database, worker_id: str) -> dict[str, Any] | None:
    """The newest weights, which the trainer will not delete until this worker unpins them."""
    db.serialize()
    published: dict[str, Any] | None = run_state.get(db, run_state.PUBLISHED)
    db.execute(workers.update().where(workers.c.id == worker_id).values(loading=published and published["version"]))
    return published


def unpin(db: Database, worker_id: str, seconds: float) -> None:
    db.serialize()
    run_state.put(db, run_state.LOAD_SECONDS, seconds)
    db.execute(workers.update().where(workers.c.id == worker_id).values(loading=None))
