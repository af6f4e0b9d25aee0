"""The trainer writes a version to a file, offers it for broadcast or shares it, and then announces it in the buffer.

An announcement has the `version` and its `checksum`. A broadcast adds the trainer's `address`, and shared memory the
id of its `offer`.
"""

import logging
import os
import threading
import time
from typing import Any, Protocol, Self

import torch

from rollbook.buffer.storages.database import Database
from rollbook.config import Config
from rollbook.coordinator import doorbell, engine_metrics, run_state
from rollbook.coordinator.workers import Worker, remove_dead
from rollbook.errors import StorageError
from rollbook.policy.checksum import matches
from rollbook.policy.state_dict import Tensors, WeightLoadError, read_tensors
from rollbook.sync import ipc_transport, methods
from rollbook.sync.file_transport import WeightFiles
from rollbook.sync.nccl_transport import Sender
from rollbook.utils import atomic_io

log = logging.getLogger(__name__)

UNREADABLE_OFFER = (
    "unreadable_offer"  # a key of the run's state: {offer, cause}, from an explorer that could not map it
)
CHECK_EVERY = 0.25  # seconds between the trainer's looks at that key

Announcement = dict[str, Any]


class Source(Protocol):
    device: torch.device

    def weights(self) -> Tensors: ...


class Publisher:
    """`version` is the newest that explorers can get, or None if the one that was announced is lost."""

    def __init__(self, config: Config, worker: Worker, source: Source) -> None:
        self._config, self._worker, self._source = config, worker, source
        self._needed: set[int] = set()  # the newest, and those that explorers were loading when it was announced
        self._seconds: float | None = None
        self._announced: Announcement = {}  # by this process
        self._files = WeightFiles(config.run_dir)
        atomic_io.remove_partial_files(self._files.folder)
        ipc_transport.sweep(self._files.folder)
        self.version = self._available(worker.storage.read(run_state.get, run_state.PUBLISHED))

        method = methods.choose(config) if config.purpose == "rollouts" else None
        host = config.sync.host or os.environ.get("MASTER_ADDR", "127.0.0.1")
        self._sender = Sender(host, source.device) if method == "nccl" else None
        self._exporter: ipc_transport.Exporter | None = None
        self._publishing, self._closing = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch_for_unreadable_offers, daemon=True)
        if method == "cuda_ipc":
            staging_device = source.device if methods.needs_staging_copy(config) else None
            self._exporter = ipc_transport.Exporter(self._files.folder, staging_device)
            self._watcher.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """A trainer that is stopped leaves its shared version as a file, for explorers that go on without it."""
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        if self._sender:
            self._sender.close()
        if not failure and self._offer_is_intact():
            self._move_offer_to_file()
        self._stop_sharing()

    def publish(self, version: int, last: bool = False) -> None:
        """The last version outlives the trainer, so it is a durable file. Any other can be rebuilt from the log."""
        if self._config.purpose != "rollouts":  # no explorer wants them
            return
        self._worker.doing, began = f"publishing version {version}", time.monotonic()
        with self._publishing:
            self._announce({"version": version, **self._put(version, self._source.weights(), last)}, last)
            if last:
                self._stop_sharing()
            if self._config.launcher.ranks > 1:
                torch.cuda.empty_cache()  # The gathered weights are gone, and an explorer may need their memory.
        self._seconds = time.monotonic() - began

    def timings(self) -> dict[str, float]:
        """Metrics of the last sync and of the generation since the last call, for the step that follows them."""
        if self._config.purpose != "rollouts":
            return {}
        metrics = self._worker.storage.write(engine_metrics.take, durable=False)
        seconds, self._seconds = self._seconds, None
        if seconds is None:
            return metrics
        loading = self._worker.storage.read(run_state.get, run_state.LOAD_SECONDS)
        return metrics | {"time/publish": seconds} | ({} if loading is None else {"time/load_weights": loading})

    def _put(self, version: int, tensors: Tensors, last: bool) -> Announcement:
        if self._sender and not last:
            return {"checksum": self._sender.offer(version, tensors), "address": self._sender.address}
        if self._exporter and not last:
            try:
                if checksum := self._exporter.offer(tensors):
                    return {"checksum": checksum, "offer": self._exporter.offer_id}
                log.warning("An explorer has not finished copying the last weights, so version %d is a file.", version)
            except (RuntimeError, OSError) as error:
                log.warning(
                    "The trainer cannot share its weights (%s). They will travel by files.",
                    ipc_transport.first_line(error),
                )
                self._stop_sharing()
        return {"checksum": self._files.write(version, tensors, self._needed, durable=last)}

    def _announce(self, announcement: Announcement, last: bool = False) -> None:
        """If a power cut loses an announcement, the trainer publishes again when it starts. So it needs no fsync."""
        loading = self._worker.storage.write(publish_version, announcement, durable=last)
        doorbell.ring(loading.keys() - {self._worker.id})
        previous = () if last or self.version is None else (self.version,)  # which the next may be written over
        self._announced, self.version = announcement, announcement["version"]
        self._needed = {announcement["version"], *(version for version in loading.values() if version is not None)}
        self._files.remove_all_but({*self._needed, *previous})
        if self._sender:
            self._sender.keep(self._needed, loading.keys())

    def _watch_for_unreadable_offers(self) -> None:
        """This needs a thread, since the trainer's own is waiting for groups that need those very weights.

        An explorer also fails to read an offer that is being replaced. That is no fault of the method, and is ignored.
        """
        while self._exporter and not self._closing.wait(CHECK_EVERY):
            try:
                report = self._worker.storage.read(run_state.get, UNREADABLE_OFFER)
            except StorageError:  # The trainer's own thread meets a lasting failure too, and reports it.
                continue
            with self._publishing:
                if report and report["offer"] == self._announced.get("offer") and self._offer_is_intact():
                    log.warning(
                        "An explorer could not load the weights (%s). They will travel by files.", report["cause"]
                    )
                    try:
                        self._move_offer_to_file()
                    except (StorageError, OSError) as error:
                        self._worker.abort_run(f"The weights can be neither shared nor written to a file: {error}")
                    self._stop_sharing()

    def _offer_is_intact(self) -> bool:
        """If the trainer's own tensors are shared, its next step changes them."""
        exporter = self._exporter
        return bool(exporter and "offer" in self._announced and matches(exporter.tensors, self._announced["checksum"]))

    def _move_offer_to_file(self) -> None:
        """The checksum stays as announced, so a file that a step has torn is never loaded."""
        assert self._exporter
        version, checksum = self._announced["version"], self._announced["checksum"]
        self._files.write(version, self._exporter.tensors, self._needed, durable=False)
        self._announce({"version": version, "checksum": checksum})

    def _stop_sharing(self) -> None:
        if self._exporter:
            self._exporter.close()
            self._exporter = None

    def _available(self, published: Announcement | None) -> int | None:
        if published is None:
            return 0
        if "address" in published or "offer" in published:
            return None
        try:
            read_tensors(self._files.path(published["version"]), published["checksum"])
        except WeightLoadError:
            return None
        return int(published["version"])


def publish_version(db: Database, published: dict[str, Any]) -> dict[str, int | None]:
    """Make weights the newest. Return each living worker's id, with the version that must stay for it."""
    db.serialize()
    run_state.put(db, run_state.PUBLISHED, published)
    return {row.id: row.loading for row in remove_dead(db)}
