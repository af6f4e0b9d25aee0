"""The trainer's half of weight sync: make a version available through a transport, and announce it in the buffer."""

import logging
import os
import threading
import time
from typing import NotRequired, Protocol, Self, TypedDict

import torch

from rollbook.buffer.storages.database import Database
from rollbook.config import Config
from rollbook.coordinator import doorbell, engine_metrics, run_state
from rollbook.coordinator.workers import Worker, remove_dead
from rollbook.errors import StorageError, first_line
from rollbook.policy.checksum import checksum_matches
from rollbook.policy.state_dict import Tensors, WeightLoadError, read_tensors
from rollbook.sync import colocation, connections, ipc_transport, methods, nccl_transport
from rollbook.sync.file_transport import WeightFiles
from rollbook.sync.weights import NamedTensors
from rollbook.utils import atomic_io

log = logging.getLogger(__name__)

# An explorer that cannot map the shared weights stores {offer, cause} under this key of the run's state.
UNREADABLE_OFFER = "unreadable_offer"
_WATCH_INTERVAL = 0.25  # seconds between the trainer's reads of that key


class Announcement(TypedDict):
    """The newest weights, as stored in `run_state.PUBLISHED`. Without `address` or `offer`, they are in a file."""

    version: int
    checksum: str
    address: NotRequired[str]  # where the trainer broadcasts them from
    offer: NotRequired[str]  # the id under which the trainer shares them in memory


class WeightSource(Protocol):
    device: torch.device

    def weights(self) -> Tensors: ...

    def stream_weights(self) -> NamedTensors: ...


class Publisher:
    """Publishes the trainer's weights, and falls back to files if memory cannot be shared.

    `version` is the newest version that explorers can load, or None if the last one announced has been lost.
    """

    def __init__(self, config: Config, worker: Worker, source: WeightSource) -> None:
        self._config = config
        self._worker = worker
        self._source = source
        self._needed_versions: set[int] = set()  # the newest, and those being loaded when it was announced
        self._publish_seconds: float | None = None
        self._announced: Announcement | None = None  # this process's latest announcement
        self._files = WeightFiles(config.run_dir)
        atomic_io.remove_partial_files(self._files.folder)
        ipc_transport.remove_leftovers(self._files.folder)
        self.version = self._surviving_version(worker.storage.read(run_state.get, run_state.PUBLISHED))

        self._sender: nccl_transport.Sender | None = None
        self._exporter: ipc_transport.Exporter | None = None
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch_for_unreadable_offers, daemon=True)
        method = methods.choose_method(config) if config.purpose == "rollouts" else None
        if method == "nccl":
            host = config.sync.host or os.environ.get("MASTER_ADDR", "127.0.0.1")
            secret = connections.create_secret(config.run_dir)
            shares_gpu = colocation.share_a_gpu(config) or colocation.is_colocated(config)
            self._sender = nccl_transport.Sender(host, source.device, secret, shares_gpu)
        elif method == "cuda_ipc":
            staging_device = source.device if methods.needs_staging_copy(config) else None
            self._exporter = ipc_transport.Exporter(self._files.folder, staging_device)
            self._watcher.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Close the transports. After a clean stop, shared weights are left as a file for explorers that go on."""
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        if self._sender:
            self._sender.close()
            connections.secret_path(self._config.run_dir).unlink(missing_ok=True)
        if not failure and self._offer_is_intact():
            self._move_offer_to_file()
        self._stop_sharing()

    def publish(self, version: int, last: bool = False) -> None:
        """Make the trainer's current weights available to explorers as `version`.

        The `last` version must outlive the trainer, so it is a durable file. Any other can be rebuilt from the log.
        """
        if self._config.purpose != "rollouts":  # The run has no explorers.
            return
        self._worker.status = f"publishing version {version}"
        start = time.monotonic()
        with self._lock:
            self._announce(self._hand_to_transport(version, last), last)
            if self._sender:
                self._sender.broadcast()
            if last:
                self._stop_sharing()
            if self._config.launcher.ranks > 1:
                torch.cuda.empty_cache()  # The gathered weights are gone, and an explorer may need their memory.
        self._publish_seconds = time.monotonic() - start

    def timings(self) -> dict[str, float]:
        """Return the metrics of weight sync and generation since the last call, to be logged with the next step."""
        if self._config.purpose != "rollouts":
            return {}
        metrics = self._worker.storage.write(engine_metrics.take, durable=False)
        if self._publish_seconds is not None:
            metrics["time/publish"] = self._publish_seconds
            self._publish_seconds = None
            if (load_seconds := self._worker.storage.read(run_state.get, run_state.LOAD_SECONDS)) is not None:
                metrics["time/load_weights"] = load_seconds
        return metrics

    def _hand_to_transport(self, version: int, last: bool) -> Announcement:
        if self._sender and not last:
            offered = self._sender.offer(version, self._source.stream_weights())
            return Announcement(version=version, checksum=offered, address=self._sender.address)
        tensors = self._source.weights()
        if self._exporter and not last:
            try:
                if checksum := self._exporter.offer(tensors):
                    return Announcement(version=version, checksum=checksum, offer=self._exporter.offer_id)
                log.warning("An explorer is still copying the last weights, so version %d goes in a file.", version)
            except (RuntimeError, OSError) as error:
                log.warning("The trainer cannot share its weights (%s). They will be sent by files.", first_line(error))
                self._stop_sharing()
        checksum = self._files.write(version, tensors, self._needed_versions, durable=last)
        return Announcement(version=version, checksum=checksum)

    def _announce(self, announcement: Announcement, last: bool = False) -> None:
        """Tell the explorers about a version, and free the versions that none of them is loading."""
        # This needs no fsync. If a power cut loses the announcement, the trainer publishes again when it starts.
        loading = self._worker.storage.write(_store_announcement, announcement, durable=last)
        doorbell.ring(loading.keys() - {self._worker.id})
        spare = () if last or self.version is None else (self.version,)  # The next version will overwrite this file.
        self._announced = announcement
        self.version = announcement["version"]
        self._needed_versions = {self.version, *(version for version in loading.values() if version is not None)}
        self._files.remove_all_but({*self._needed_versions, *spare})
        if self._sender:
            self._sender.keep(self._needed_versions, loading.keys() - {self._worker.id})

    def _surviving_version(self, published: Announcement | None) -> int | None:
        """Return the version that an earlier trainer published, if it can still be loaded. The base model is 0."""
        if published is None:
            return 0
        if "address" in published or "offer" in published:
            return None
        try:
            read_tensors(self._files.path(published["version"]), published["checksum"])
        except WeightLoadError:
            return None
        return published["version"]

    def _watch_for_unreadable_offers(self) -> None:
        """Switch to files when an explorer reports that it cannot map the current shared weights.

        This runs in a thread, because the trainer's main thread is waiting for groups that need those very weights.
        A report about an offer that has since been replaced is no fault of the transport, and is ignored.
        """
        while self._exporter and not self._closing.wait(_WATCH_INTERVAL):
            try:
                report = self._worker.storage.read(run_state.get, UNREADABLE_OFFER)
            except StorageError:  # If the failure lasts, the main thread meets it too, and reports it.
                continue
            with self._lock:
                is_current = report and self._announced and report["offer"] == self._announced.get("offer")
                if not is_current or not self._offer_is_intact():
                    continue
                log.warning("An explorer could not load the weights (%s). They will be sent by files.", report["cause"])
                try:
                    self._move_offer_to_file()
                except (StorageError, OSError) as error:
                    self._worker.abort_run(f"The weights can be neither shared nor written to a file: {error}")
                self._stop_sharing()

    def _offer_is_intact(self) -> bool:
        """Return whether shared weights still match their checksum. A step changes them if they are not a copy."""
        if not self._exporter or not self._announced or "offer" not in self._announced:
            return False
        return checksum_matches(self._exporter.tensors, self._announced["checksum"])

    def _move_offer_to_file(self) -> None:
        """Republish the shared weights as a file. The checksum is kept, so a file torn by a step is never loaded."""
        assert self._exporter and self._announced
        version = self._announced["version"]
        self._files.write(version, self._exporter.tensors, self._needed_versions, durable=False)
        self._announce(Announcement(version=version, checksum=self._announced["checksum"]))

    def _stop_sharing(self) -> None:
        if self._exporter:
            self._exporter.close()
            self._exporter = None


def _store_announcement(db: Database, announcement: Announcement) -> dict[str, int | None]:
    """Store an announcement. Return the version that each live worker is loading, if any, by worker id."""
    db.lock_exclusively()
    run_state.put(db, run_state.PUBLISHED, announcement)
    return {row.id: row.loading for row in remove_dead(db)}
