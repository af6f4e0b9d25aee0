"""The buffer as users hold it: put, lease, ack, release and query."""

import operator
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Self

from rollbook.buffer import leases, read, retention, sampling, write
from rollbook.buffer.storages import connect
from rollbook.buffer.storages.base import Storage
from rollbook.errors import BufferFull, LeaseLost, StorageError
from rollbook.experience import Group, require_finite
from rollbook.plugins import Spec
from rollbook.utils.polling import Poller


def open_buffer(
    url: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    keep_steps: int | None = None,
    storage: Spec | None = None,
) -> "Buffer":
    """Open the buffer at `sqlite:///file`, `postgresql://...`, `file:///folder` or `queue://name`, or create it.

    `capacity` bounds the groups that wait for their first use. `keep_steps` turns on retention: used-up groups are
    removed that many acks later. `storage` names a storage of your own, which then receives `url`.
    """
    for name, value, least in (("capacity", capacity, 1), ("keep_steps", keep_steps, 0)):
        if value is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    return Buffer(connect(os.fspath(url), storage), capacity, keep_steps)


class Buffer:
    """An open buffer. Threads may share one; each process opens its own."""

    def __init__(self, storage: Storage, capacity: int | None, keep_steps: int | None) -> None:
        self._storage = storage
        self._capacity, self._keep_steps = storage.limits(capacity, keep_steps)
        self._prepared: set[sampling.Selection] = set()
        self._releases = 0  # since the last ack, so that a random lease differs from one just released

    def put(self, groups: Iterable[Group], *, timeout: float | None = None) -> None:
        """Store groups: all or none, and durable on return. An id that was put before is left as it was.

        A full buffer blocks until readers make room, or raises when `timeout` seconds have passed.
        """
        entries = [write.GroupInsert(group) for group in groups]
        if not all(isinstance(entry.group, Group) for entry in entries):
            raise TypeError("put takes Group objects: wrap records as Group(id=..., experiences=[...])")
        wait = Poller(timeout)
        while self._storage.write(write.put, entries, self._capacity) is None:
            if wait.over:
                raise BufferFull(f"The buffer stayed at its capacity of {self._capacity} groups. Nothing was stored.")
            wait.sleep(f"room in the buffer, whose capacity is {self._capacity} groups")

    def lease(
        self,
        count: int,
        *,
        strategy: Any = "fifo",
        max_uses: int = 1,
        where: str | None = None,
        ttl: float = 60.0,
        timeout: float | None = 0.0,
    ) -> "Lease":
        """Borrow `count` groups for `ttl` seconds, or those that there are when `timeout` comes (None: never)."""
        count, max_uses = operator.index(count), operator.index(max_uses)
        if count < 1 or max_uses < 1 or not ttl > 0:
            raise ValueError(f"count, max_uses and ttl must be positive, not {count}, {max_uses} and {ttl}")
        order = sampling.order_of(sampling.resolve(strategy))
        selection = sampling.Selection(order, min(max_uses, 2**31 - 1), where)
        self._prepare(selection)
        token, wait = uuid.uuid4().hex, Poller(timeout)
        while True:
            last_try = wait.over
            least = 1 if last_try else count
            arguments = (selection, count, least, self._releases, token, float(ttl))
            seqs = self._storage.write(leases.lease, *arguments, durable=False)
            if seqs or last_try:
                return Lease(self, token, selection.max_uses, self._load(seqs, token))
            wait.sleep(f"{count} groups to lease")

    def query(self, sql: str) -> list[dict[str, Any]]:
        """The rows of one read-only SQL statement over the public views."""
        with self._storage.query(sql) as (columns, rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]

    def close(self) -> None:
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, selection: sampling.Selection) -> None:
        if selection in self._prepared:
            return
        if selection.where:
            self._storage.check_condition(selection.where)
        if not self._prepared:
            self._storage.write(leases.reopen_set_aside)
        self._storage.write(sampling.create_index, selection.order)
        self._prepared.add(selection)

    def _load(self, seqs: list[int], token: str) -> read.LoadedBatch:
        loaded = self._storage.read(read.load_groups, seqs) if seqs else read.LoadedBatch()
        if loaded.damaged:
            self._storage.write(leases.drop, list(loaded.damaged), leases.CORRUPT)
            self._storage.write(leases.release, loaded.seqs, token)
            raise StorageError(
                f"In {self._storage.name}, {'; '.join(loaded.damaged.values())}. It is set aside until the buffer is "
                "next opened. Lease again to read the other groups."
            )
        return loaded


class Lease:
    """Groups that no other reader gets until this lease is acked, is released or lapses."""

    def __init__(self, buffer: Buffer, token: str, max_uses: int, loaded: read.LoadedBatch) -> None:
        self.groups: list[Group] = list(loaded.groups)
        self._buffer, self._token, self._max_uses, self._loaded = buffer, token, max_uses, loaded
        self._ended = False

    def ack(self, step: int | None = None, *, priorities: Mapping[str, float] | None = None) -> None:
        """Count one use of each group, log it under `step`, and give groups new priorities by id."""
        buffer, loaded = self._buffer, self._loaded
        seqs = {group.id: seq for group, seq in zip(loaded.groups, loaded.seqs, strict=True)}
        if unknown := (priorities or {}).keys() - seqs:
            raise ValueError(f"priorities names groups that are not in this lease: {', '.join(sorted(unknown))}")
        updates = {seqs[name]: require_finite("priority", value) for name, value in (priorities or {}).items()}
        step = None if step is None else operator.index(step)
        use = leases.Ack(self._token, loaded.seqs, loaded.record_ids, self._max_uses, step, priorities=updates)
        if self._end(leases.ack, use):
            buffer._releases = 0
            retention.enforce(buffer._storage, buffer._keep_steps)

    def release(self) -> None:
        """Hand the groups back unused."""
        if self._end(leases.release, self._loaded.seqs, self._token):
            self._buffer._releases += 1

    def _end(self, transaction: Any, *arguments: Any) -> bool:
        """Return whether the lease held any group. An empty one ends without a transaction."""
        if self._ended:
            raise LeaseLost("This lease has already been acked or released.")
        if self._loaded.seqs:
            self._buffer._storage.write(transaction, *arguments)
        self._ended = True
        return bool(self._loaded.seqs)
