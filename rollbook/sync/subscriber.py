"""An explorer's half of weight sync: load the version that the trainer has announced, from whichever transport."""

import asyncio
import logging
import time
from typing import Protocol

from rollbook.buffer.schema import workers
from rollbook.buffer.storages.database import Database
from rollbook.config import Config
from rollbook.coordinator import run_state
from rollbook.coordinator.doorbell import Doorbell
from rollbook.coordinator.workers import Worker
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync import connections
from rollbook.sync.file_transport import WeightFiles
from rollbook.sync.publisher import UNREADABLE_OFFER, Announcement
from rollbook.sync.weights import WeightsRef
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RETRY_AFTER = 1.0  # seconds, unless the trainer announces other weights first


class WeightReceiver(Protocol):
    async def load(self, weights: WeightsRef) -> None: ...


class Subscriber:
    """Keeps an explorer's engine on the newest weights. The trainer rings `doorbell` when it announces a version."""

    def __init__(self, config: Config, worker: Worker) -> None:
        self.doorbell = Doorbell(worker.id)
        self._worker = worker
        self._run_dir = config.run_dir
        self._files = WeightFiles(config.run_dir)
        self._loaded: tuple[int, str] | None = None  # the engine's version and its checksum
        self._last_error = ""
        self._poller: Poller | None = None

    def is_behind(self, published: Announcement | None) -> bool:
        return published is not None and (published["version"], published["checksum"]) != self._loaded

    def invalidate(self) -> None:
        """Note that the engine has been given other weights, so that the next sync loads the newest again."""
        self._loaded = None

    async def sync_weights(self, published: Announcement | None, engine: WeightReceiver) -> bool:
        """Load the newest weights into `engine`, unless it has them. Return False if they cannot be loaded now."""
        if published is None or not self.is_behind(published):
            return True
        start = time.monotonic()
        self._worker.status = f"loading version {published['version']}"
        published = await self._worker.write(pin_published, self._worker.id, durable=False) or published
        try:
            with self._files.reading(published["version"]):
                await engine.load(self._locate(published))
            self._loaded = published["version"], published["checksum"]
            self._poller = None
        except WeightLoadError as error:
            await self._report_failure(published, str(error))
            self._loaded = None
            self._last_error = str(error)
        finally:
            await self._worker.write(unpin, self._worker.id, time.monotonic() - start, durable=False)
        return self._loaded is not None

    async def pause(self) -> None:
        """Wait after a failed load, until the retry is due or the trainer announces another version."""

        def cause() -> str:
            return f"the trainer to publish readable weights ({self._last_error}); {self._worker.report_on('trainer')}"

        self._poller = self._poller or Poller()
        await self.doorbell.interrupt(asyncio.sleep(RETRY_AFTER + self._poller.next_delay(cause)))

    def _locate(self, published: Announcement) -> WeightsRef:
        version, checksum = published["version"], published["checksum"]
        if "address" in published:
            address = published["address"]
            key = connections.key_for(self._read_secret(), address)
            return WeightsRef(version, address=address, key=key, explorer_id=self._worker.id, checksum=checksum)
        if "offer" in published:
            folder = str(self._files.folder)
            return WeightsRef(version, shared_in=folder, offer_id=published["offer"], checksum=checksum)
        return WeightsRef(version, {str(self._files.path(version)): checksum})

    def _read_secret(self) -> str:
        try:
            return connections.read_secret(self._run_dir)
        except OSError as error:
            raise WeightLoadError(f"the run's secret cannot be read ({error})") from error

    async def _report_failure(self, published: Announcement, cause: str) -> None:
        if "offer" in published:  # Only the trainer can tell a fault from an offer that it has just replaced.
            report = {"offer": published["offer"], "cause": cause}
            await self._worker.write(run_state.put, UNREADABLE_OFFER, report, durable=False)
            log.debug("Version %d could not be loaded: %s", published["version"], cause)
        elif cause != self._last_error:
            hint = "read the trainer's run_dir"
            if "address" in published:
                hint = f"reach sync.host, and can {hint} or has the same {connections.SECRET_VARIABLE}"
            log.warning(
                "The weights could not be loaded: %s. Check that this explorer can %s. "
                "The trainer publishes them again when it restarts.",
                cause,
                hint,
            )


def pin_published(db: Database, worker_id: str) -> Announcement | None:
    """Return the newest announcement. The trainer will keep that version until this worker calls `unpin`."""
    db.lock_exclusively()
    published: Announcement | None = run_state.get(db, run_state.PUBLISHED)
    db.execute(workers.update().where(workers.c.id == worker_id).values(loading=published and published["version"]))
    return published


def unpin(db: Database, worker_id: str, load_seconds: float) -> None:
    db.lock_exclusively()
    run_state.put(db, run_state.LOAD_SECONDS, load_seconds)
    db.execute(workers.update().where(workers.c.id == worker_id).values(loading=None))
