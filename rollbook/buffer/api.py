"""The buffer's public interface: put groups, lease them, ack or release the lease, and query with SQL."""

import logging
import operator
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from rollbook.buffer import late_rewards, leases, read, retention, sampling, write
from rollbook.buffer.storages import connect
from rollbook.buffer.storages.base import Storage
from rollbook.errors import BufferFull, LeaseLost, StorageError
from rollbook.experience import Group, require_finite
from rollbook.plugins import Spec
from rollbook.utils.polling import Poller
from rollbook.utils.text import sanitize_text

log = logging.getLogger(__name__)


def open_buffer(
    url: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    keep_steps: int | None = None,
    storage: Spec | None = None,
) -> "Buffer":
    """Open or create the buffer at `sqlite:///file`, `postgresql://...`, `file:///folder` or `queue://name`.

    `capacity` limits how many groups may wait for their first use. If `keep_steps` is set, a group is deleted that
    many acks after its last use. `storage` names a custom storage, which then receives `url`.
    """
    for name, value, minimum in (("capacity", capacity, 1), ("keep_steps", keep_steps, 0)):
        if value is not None and value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return Buffer(connect(os.fspath(url), storage), capacity, keep_steps)


class Buffer:
    """An open experience buffer. Threads may share one, but each process must open its own."""

    def __init__(self, storage: Storage, capacity: int | None, keep_steps: int | None) -> None:
        self._storage = storage
        self._capacity, self._keep_steps = storage.limits(capacity, keep_steps)
        self._prepared: set[sampling.Selection] = set()
        self._releases_since_ack = 0  # It seeds random sampling, so that a released batch is not drawn again.

    def put(self, groups: Iterable[Group], *, timeout: float | None = None) -> None:
        """Store groups atomically and durably. A group whose id is already in the buffer is ignored.

        If the buffer is full, this blocks until readers have used enough groups, or raises after `timeout` seconds.
        """
        inserts = [write.GroupInsert(group) for group in groups]
        if not all(isinstance(insert.group, Group) for insert in inserts):
            raise TypeError("put takes Group objects: wrap records as Group(id=..., experiences=[...])")
        poller = Poller(timeout)
        while self._storage.write(write.put, inserts, self._capacity) is None:
            if poller.expired:
                raise BufferFull(f"The buffer stayed at its capacity of {self._capacity} groups. Nothing was stored.")
            poller.sleep(f"readers to use groups, because the buffer is at its capacity of {self._capacity}")

    def lease(
        self,
        count: int,
        *,
        strategy: Spec | sampling.Strategy = "fifo",
        max_uses: int = 1,
        where: str | None = None,
        ttl: float = 60.0,
        timeout: float | None = 0.0,
    ) -> "Lease":
        """Reserve `count` groups for this reader for `ttl` seconds.

        If there are still fewer after `timeout` seconds, the lease holds those. A timeout of None waits indefinitely.
        """
        count, max_uses = operator.index(count), operator.index(max_uses)
        if count < 1 or max_uses < 1 or not ttl > 0:
            raise ValueError(f"count, max_uses and ttl must be positive, not {count}, {max_uses} and {ttl}")
        selection = sampling.Selection(sampling.order_of(strategy), min(max_uses, 2**31 - 1), where)
        self._prepare(selection)
        token = uuid.uuid4().hex
        poller = Poller(timeout)
        while True:
            is_last_try = poller.expired
            min_count = 1 if is_last_try else count
            group_pks = self._storage.write(
                leases.lease, selection, count, min_count, self._releases_since_ack, token, float(ttl), durable=False
            )
            if group_pks or is_last_try:
                return Lease(self, token, selection.max_uses, self._load(group_pks, token))
            poller.sleep(f"{count} groups to lease")

    def reward(self, episode_id: str, value: float) -> None:
        """Durably reward an episode that was stored without a reward. A repeat is harmless, but another value raises.

        If a trainer has dropped the episode's group for lack of rewards, the group can be trained on again.
        """
        if not isinstance(episode_id, str) or sanitize_text(episode_id) != episode_id:
            raise ValueError(f"episode_id must be text as the experiences view shows it, not {episode_id!r:.80}")
        if not self._storage.write(late_rewards.put, episode_id, require_finite("a reward", value)):
            log.warning("The reward of %s is stored, but its group was taken for training without it.", episode_id)

    def query(self, sql: str) -> list[dict[str, Any]]:
        """Run one read-only SQL statement on the public views, and return its rows."""
        with self._storage.query(sql) as (columns, rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]

    def close(self) -> None:
        """Close the connection to the storage. Leaving a `with` block does the same."""
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, selection: sampling.Selection) -> None:
        """Validate a selection's `where` and index its order, the first time that the selection is used."""
        if selection in self._prepared:
            return
        if selection.where:
            self._storage.check_condition(selection.where)
        if not self._prepared:
            self._storage.write(leases.reopen_excluded_and_corrupt)
        self._storage.write(sampling.create_index, selection.order)
        self._prepared.add(selection)

    def _load(self, group_pks: list[int], token: str) -> read.LoadedBatch:
        batch = self._storage.read(read.load_groups, group_pks) if group_pks else read.LoadedBatch()
        if batch.corrupt:
            self._storage.write(leases.drop, list(batch.corrupt), leases.CORRUPT)
            self._storage.write(leases.release, batch.group_pks, token)
            raise StorageError(
                f"In {self._storage.name}, {'; '.join(batch.corrupt.values())}. It is skipped until the buffer is "
                "next opened. Lease again to read the other groups."
            )
        return batch


class Lease:
    """A batch of groups that no other reader can get until the lease is acked, is released or expires."""

    def __init__(self, buffer: Buffer, token: str, max_uses: int, batch: read.LoadedBatch) -> None:
        self.groups: list[Group] = list(batch.groups)  # The leased groups. There may be none.
        self._buffer, self._token, self._max_uses, self._batch = buffer, token, max_uses, batch
        self._ended = False

    def ack(self, step: int | None = None, *, priorities: Mapping[str, float] | None = None) -> None:
        """Confirm that the groups were used. `priorities` sets new ones by group id.

        `training_log` shows the use under `step`, but a run's trainer never takes that for one of its own steps.
        """
        batch = self._batch
        priorities = priorities or {}
        pk_by_id = {group.id: group_pk for group, group_pk in zip(batch.groups, batch.group_pks, strict=True)}
        if unknown := priorities.keys() - pk_by_id:
            raise ValueError(f"priorities names groups that are not in this lease: {', '.join(sorted(unknown))}")
        by_pk = {pk_by_id[group_id]: require_finite("priority", value) for group_id, value in priorities.items()}
        step = None if step is None else operator.index(step)
        use = leases.Ack(self._token, batch.group_pks, batch.record_ids, self._max_uses, None, None, by_pk, step)
        if self._end(leases.ack, use):
            self._buffer._releases_since_ack = 0
            retention.enforce(self._buffer._storage, self._buffer._keep_steps)

    def release(self) -> None:
        """Return the groups to the buffer without counting a use."""
        if self._end(leases.release, self._batch.group_pks, self._token):
            self._buffer._releases_since_ack += 1

    def _end(self, transaction: Callable[..., object], *arguments: object) -> bool:
        """End the lease with a transaction, and return whether it held any group. An empty lease runs none."""
        if self._ended:
            raise LeaseLost("This lease has already been acked or released.")
        if self._batch.group_pks:
            self._buffer._storage.write(transaction, *arguments)
        self._ended = True
        return bool(self._batch.group_pks)
