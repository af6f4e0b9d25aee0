"""The trainer's end of the `nccl` transport. `nccl_receiver` is the end in each worker of an engine.

The trainer keeps a snapshot of each version that may still be requested. Workers that ask for a version at about the
same time are served together, so that it leaves the trainer only once:

- Those on other GPUs get one NCCL broadcast. Only `Sender.broadcast` uses NCCL, and the trainer calls it on its main
  thread between two steps, so it cannot overlap with FSDP's collectives.
- All others form a chain over TCP, in which each passes the bytes on as they arrive. Threads feed these chains while
  training goes on, so an explorer can join at any time.

When a member of either kind dies, the others ask again, for the buckets that they still lack.
"""

import contextlib
import logging
import socket
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch

from rollbook.errors import first_line
from rollbook.sync import connections, nccl_group, rendezvous
from rollbook.sync.buckets import Slot, Snapshot, take_snapshot
from rollbook.sync.connections import Connection

log = logging.getLogger(__name__)

MAX_GATHER_SECONDS = 2.0  # the longest wait for other explorers to ask for a version too
GATHER_BYTES_PER_SECOND = 1e8  # The wait is shorter if sending a second copy at this rate would be quicker.
MAX_NCCL_FAILURES = 3  # After this many in a row, the trainer uses only TCP.
FREE_GPU_SHARE = 0.2  # A snapshot leaves this much of the GPU free, beyond what the last step needed.


@dataclass(frozen=True)
class Request:
    """A worker's first message."""

    version: int
    explorer_id: str
    workers: int  # how many workers that explorer has, all of which will ask
    gpu: str | None
    group_id: str | None  # the NCCL group that the worker still has from an earlier version
    relay_port: int | None  # where the next member of a chain can connect; with None, the worker is served alone
    start: int = 0  # the first bucket that it lacks
    is_retry: bool = False


@dataclass(frozen=True)
class Plan:
    """The trainer's answer: what it will send, and by which way."""

    layouts: list[list[Slot]]
    checksum: str
    start: int  # the first bucket that is sent
    upstream: str | None = None  # in a chain, the address of the member before this one
    has_downstream: bool = False
    group_id: str | None = None  # for NCCL
    rank: int = 0
    group_size: int = 0


class _Member(NamedTuple):
    connection: Connection
    request: Request


class Sender:
    """Serves versions at `address`, to workers that have `key`."""

    def __init__(self, host: str, device: torch.device, secret: str, shares_gpu: bool = False) -> None:
        """With `shares_gpu`, snapshots go to host memory, since an engine needs what the trainer leaves free."""
        self._may_use_device_memory = device.type == "cuda" and not shares_gpu
        self._listener = rendezvous.listen(host, 0)
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.key = connections.key_for(secret, self.address)
        self._device, self._gpu = device, nccl_group.gpu_id(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # for the threads' copies
        self._group: nccl_group.NcclGroup | None = None
        self._nccl_failures = 0
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()
        self._changed = threading.Condition()  # It guards the attributes below.
        self._versions: dict[int, Snapshot] = {}
        self._explorer_ids: set[str] = set()
        self._served: dict[int, set[str]] = {}  # by version, the explorers that nobody waits for any more
        self._waiting: dict[int, list[_Member]] = defaultdict(list)
        self._reserved: int | None = None  # the version whose requests wait for `broadcast`
        self._start_thread(self._accept)

    def offer(self, version: int, tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
        """Copy the tensors as `version`, and return their checksum. Once it is announced, call `broadcast`."""
        snapshot = take_snapshot(tensors, self._device, self._spare_device_bytes())
        with self._changed:
            self._versions[version], self._served[version] = snapshot, set()
            if self._gpu and self._nccl_failures < MAX_NCCL_FAILURES:
                self._reserved = version
        return snapshot.checksum

    def keep(self, versions: Collection[int], explorer_ids: Collection[str]) -> None:
        """Free every version except these, and note which explorers are alive to ask for one."""
        with self._changed:
            for version in self._versions.keys() - versions:
                del self._versions[version], self._served[version]
            self._explorer_ids = set(explorer_ids)
            self._changed.notify_all()

    def broadcast(self) -> None:
        """Send the version just offered by NCCL, to the workers on other GPUs that ask for it in time."""
        if self._reserved is None:
            return
        snapshot, members = self._gather(self._reserved)
        by_gpu = {member.request.gpu: member for member in members if member.request.gpu not in (None, self._gpu)}
        on_gpus = list(by_gpu.values())[: nccl_group.MAX_SIZE - 1]  # NCCL refuses two ranks on one GPU.
        if others := [member for member in members if member not in on_gpus]:
            self._start_thread(self._send_by_chain, snapshot, others)
        if not on_gpus:
            return
        try:
            self._send_by_nccl(snapshot, on_gpus)
            self._nccl_failures = 0
        except (RuntimeError, OSError) as error:
            self._drop_group()
            self._nccl_failures += 1
            affected = "This version goes" if self._nccl_failures < MAX_NCCL_FAILURES else "From now on, weights go"
            log.warning("The NCCL broadcast failed (%s). %s by TCP.", first_line(error), affected)
        finally:
            for member in on_gpus:
                member.connection.close()

    def close(self) -> None:
        """Stop accepting requests, and give the transfers in progress five seconds to finish."""
        self._closing.set()
        with contextlib.suppress(OSError):
            socket.create_connection(self._listener.getsockname(), 1).close()  # This wakes the accepting thread.
        deadline = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._listener.close()
        self._drop_group()

    def _spare_device_bytes(self) -> int:
        """Return how much of a snapshot may stay on the GPU.

        torch's cache still holds the memory of the last step, so what is free now is free at a step's peak too. The
        first version may come before any step, so it goes to the host.
        """
        if not self._may_use_device_memory or not self._versions:
            return 0
        free, total = torch.cuda.mem_get_info(self._device)
        return int(free - FREE_GPU_SHARE * total)

    def _start_thread(self, function: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=function, args=args, daemon=True)
        with self._changed:
            thread.start()
            self._threads = [running for running in (*self._threads, thread) if running.is_alive()]

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                self._start_thread(self._admit, self._listener.accept()[0])
            except (OSError, RuntimeError):  # The process may be short of file descriptors or threads for a moment.
                self._closing.wait(0.1)

    def _admit(self, stream: socket.socket) -> None:
        """Read a request. The thread of the first to ask for a version waits for the others, and serves them all."""
        try:
            connection = Connection(stream, self.key, is_server=True)
            request = Request(**connection.receive())
        except OSError as error:
            stream.close()
            log.debug("A connection to the weights port was dropped: %s", error)
            return
        member = _Member(connection, request)
        with self._changed:
            snapshot, members = self._versions.get(request.version), [member]
            if snapshot and request.relay_port:
                self._waiting[request.version].append(member)
                self._changed.notify_all()
                if len(self._waiting[request.version]) > 1 or request.version == self._reserved:
                    return
                _, members = self._gather(request.version)
        if snapshot:
            self._send_by_chain(snapshot, members)
        else:
            with contextlib.suppress(OSError), contextlib.closing(connection):
                connection.send(None)

    def _gather(self, version: int) -> tuple[Snapshot, list[_Member]]:
        """Wait briefly until every explorer that lacks the version has asked for it, and take their requests."""

        def all_have_asked() -> bool:
            requests = [member.request for member in self._waiting[version]]
            counts = Counter(request.explorer_id for request in requests)
            awaited = self._explorer_ids - self._served.get(version, set())
            is_complete = all(counts[request.explorer_id] >= request.workers for request in requests)
            # After a failure, nobody knows which members are still alive to ask again.
            return is_complete and awaited <= counts.keys() and not any(request.is_retry for request in requests)

        with self._changed:
            snapshot = self._versions[version]
            self._changed.wait_for(all_have_asked, min(MAX_GATHER_SECONDS, snapshot.nbytes / GATHER_BYTES_PER_SECOND))
            members = self._waiting.pop(version, [])
            self._served.get(version, set()).update(member.request.explorer_id for member in members)
            if version == self._reserved:
                self._reserved = None
        # Workers on one machine become neighbours, so that the machine's link carries one copy each way.
        return snapshot, sorted(members, key=lambda member: (member.connection.peer_host, member.request.gpu or ""))

    def _send_by_chain(self, snapshot: Snapshot, members: Sequence[_Member]) -> None:
        """Tell each member who comes before it, and send the buckets to the first."""
        plan = _plan_for(snapshot, members)
        try:
            for member in members:
                member.connection.send(asdict(replace(plan, has_downstream=member is not members[-1])))
                plan = replace(plan, upstream=f"{member.connection.peer_host}:{member.request.relay_port}")
            for bucket in snapshot.buckets[plan.start :]:
                members[0].connection.write(self._on_host(bucket.data).numpy().data)
        except (RuntimeError, OSError) as error:
            log.warning("A transfer of the weights broke off, and its explorers can ask again: %s", first_line(error))
        finally:
            for member in members:
                member.connection.close()

    def _on_host(self, data: torch.Tensor) -> torch.Tensor:
        if data.is_cpu:
            return data
        with torch.cuda.stream(self._stream):  # On the default stream, the copy would wait for the step's kernels.
            return torch.empty(len(data), dtype=torch.uint8, pin_memory=True).copy_(data)

    def _send_by_nccl(self, snapshot: Snapshot, members: Sequence[_Member]) -> None:
        """Broadcast the buckets. The communicator is kept for as long as the same workers ask for each version."""
        peers, size = [member.connection for member in members], 1 + len(members)
        group = self._group
        if not group or group.size != size or any(member.request.group_id != group.id for member in members):
            self._drop_group()
            self._group = nccl_group.NcclGroup(uuid.uuid4().hex, 0, size, self._device, peers[0].local_host)
        assert self._group
        plan = replace(_plan_for(snapshot, members), group_id=self._group.id, group_size=size)
        for rank, peer in enumerate(peers, 1):
            peer.set_timeout(nccl_group.TIMEOUT_SECONDS)
            peer.send(asdict(replace(plan, rank=rank)))
        if self._group is not group:
            self._group.connect(peers)
        for bucket in snapshot.buckets[plan.start :]:
            self._group.broadcast(bucket.data.to(self._device, non_blocking=True), peers)
        for peer in peers:  # A worker that is still receiving would take a closed connection for a failure.
            peer.receive()

    def _drop_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group.abort()


def _plan_for(snapshot: Snapshot, members: Sequence[_Member]) -> Plan:
    layouts = [bucket.layout for bucket in snapshot.buckets]
    return Plan(layouts, snapshot.checksum, min(member.request.start for member in members))
