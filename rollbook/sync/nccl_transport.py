"""The `nccl` transport: weights are broadcast in buckets, by NCCL between different GPUs and otherwise by gloo.

The trainer keeps a CPU copy of each version that may still be requested, and sends it from threads. It forms a separate
process group, called a link, with the workers of each engine. So an engine can join at any time, and its death breaks
no other link.
"""

import contextlib
import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from rollbook.errors import first_line
from rollbook.policy.checksum import Checksum, as_bytes, checksum
from rollbook.policy.state_dict import Tensors, WeightLoadError
from rollbook.sync import rendezvous

log = logging.getLogger(__name__)

BUCKET_BYTES = 2**27  # A larger tensor gets a bucket to itself.
TIMEOUT = timedelta(seconds=60)  # for one bucket, and for a link's members to connect
_REQUESTS = "requests"  # the queue, in the trainer's store, through which engines ask for versions
_ALIGNMENT = 16  # bytes

_open_link: dict[tuple[str, str], "_Link"] = {}  # a receiving process's only link, by address and name
_environ_lock = threading.Lock()


class _Slot(NamedTuple):
    """One tensor's place in a bucket, as a range of bytes."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class _Bucket:
    data: torch.Tensor
    layout: list[_Slot]


class Sender:
    """The trainer's end of the transport. It serves requests for versions at `address`."""

    def __init__(self, host: str, device: torch.device) -> None:
        self._store = cast(Any, rendezvous.serve_store(host, 0, TIMEOUT))  # torch's type stubs lack `clone`.
        self.address = f"{host}:{self._store.port}"
        self._device = device
        self._versions: dict[int, list[_Bucket]] = {}
        self._checksums: dict[int, str] = {}
        self._links: dict[str, _Link] = {}  # by explorer id, which is the first part of a link's name
        self._gpu_lock = threading.Lock()  # NCCL may deadlock if two threads use it on one GPU at once.
        self._sending: list[threading.Thread] = []
        self._accepting = threading.Thread(target=self._accept, args=(self._store.clone(),), daemon=True)
        self._accepting.start()

    def offer(self, version: int, tensors: Tensors) -> str:
        """Copy the tensors so that engines can request them as `version`, and return their checksum."""
        self._checksums[version] = checksum(tensors)
        self._versions[version] = list(_pack(tensors))
        return self._checksums[version]

    def keep(self, versions: Collection[int], explorer_ids: Collection[str]) -> None:
        """Free every version and every explorer's link except these."""
        for version in self._versions.keys() - versions:
            del self._versions[version], self._checksums[version]
        for explorer_id in set(self._links) - set(explorer_ids):
            self._links.pop(explorer_id, None)

    def close(self) -> None:
        """Stop accepting requests, and give the transfers in progress five seconds to finish."""
        self._store.queue_push(_REQUESTS, "null")
        self._accepting.join()
        deadline = time.monotonic() + 5
        for thread in self._sending:
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self, store: Any) -> None:
        store.set_timeout(timedelta(days=1))  # torch prints a warning at every timeout.
        while True:
            with contextlib.suppress(dist.DistStoreError):  # No request came before the timeout.
                if (request := json.loads(store.queue_pop(_REQUESTS))) is None:
                    return
                sender = threading.Thread(target=self._send, args=(store.clone(),), kwargs=request, daemon=True)
                sender.start()
                self._sending = [thread for thread in (*self._sending, sender) if thread.is_alive()]

    def _send(self, store: dist.Store, name: str, is_new: bool, workers: int, version: int) -> None:
        """Answer one request: tell each of the engine's workers the buckets' layouts, and broadcast the buckets."""
        store.set_timeout(TIMEOUT)
        explorer_id = name.partition("/")[0]
        offered_checksum = self._checksums.get(version)
        buckets = self._versions.get(version)
        link = self._links.pop(explorer_id, None)
        try:
            if is_new:
                link = _Link(store, name, self._device, 0, 1 + workers)
            layouts = None  # This tells the workers that the version cannot be sent.
            if buckets is not None and link is not None:
                layouts = [(len(bucket.data), bucket.layout) for bucket in buckets]
            for rank in range(1, 1 + workers):
                store.queue_push(f"{name}/layouts/{rank}", json.dumps([layouts, offered_checksum]))
            if buckets is not None and link is not None:
                self._links[explorer_id] = link  # The next request may come as soon as the last bucket arrives.
                with self._gpu_lock if link.device.type == "cuda" else contextlib.nullcontext():
                    for bucket in buckets:
                        link.broadcast(bucket.data)
        except (RuntimeError, OSError) as error:
            log.warning("Weight version %d did not reach an explorer: %s", version, first_line(error))


def receive(
    address: str,
    link_name: str,
    version: int,
    announced_checksum: str | None,
    device: torch.device,
    rank: int,
    world_size: int,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a version's tensors as they arrive at one of an engine's `world_size` workers.

    Do not generate with them before the iteration has ended, because only then is the checksum verified. Without an
    announced checksum, the sender's is used. The link is kept for the next call. After a failure, pass a new name.
    """
    received = Checksum()
    link = _open_link.pop((address, link_name), None)
    _open_link.clear()
    try:
        store = link.store if link else _connect(address)
        if rank == 0:
            request = {"name": link_name, "is_new": link is None, "workers": world_size, "version": version}
            store.queue_push(_REQUESTS, json.dumps(request))
        link = link or _Link(store, link_name, device, 1 + rank, 1 + world_size)
        layouts, offered_checksum = json.loads(store.queue_pop(f"{link_name}/layouts/{1 + rank}"))
        if layouts is None:
            raise ConnectionError("it no longer holds that version, or the connection was reset")
        for size, layout in layouts:
            data = link.broadcast(torch.empty(size, dtype=torch.uint8, device=link.device))
            for name, dtype, shape, start, end in layout:
                tensor = data[start:end].view(getattr(torch, dtype)).view(shape)
                received.add(name, tensor)
                yield name, tensor
    except (RuntimeError, OSError) as error:
        cause = first_line(error)
        raise WeightLoadError(f"the trainer at {address} did not send version {version}: {cause}") from error
    if received.value() != (announced_checksum or offered_checksum):
        raise WeightLoadError(f"the checksum of version {version} from the trainer at {address} does not match")
    _open_link[address, link_name] = link


class _Link:
    """A process group of the trainer, which is rank 0, and the workers of one engine."""

    def __init__(self, store: Any, name: str, device: torch.device, rank: int, size: int) -> None:
        self.store = store
        link_store = dist.PrefixStore(name, store)
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        link_store.set(f"gpu/{rank}", gpu)
        gpus = link_store.multi_get([f"gpu/{member}" for member in range(size)])
        if all(gpus) and len(set(gpus)) == size:  # NCCL refuses two ranks on one GPU.
            self.device = device
            self._group = _nccl_group(link_store, rank, size, store.host)
        else:
            self.device = torch.device("cpu")
            self._group = _gloo_group(link_store, rank, size, rendezvous.local_address(store.host))
        self._stream = torch.cuda.Stream(device) if self.device.type == "cuda" else None  # It overlaps with training.

    def broadcast(self, data: torch.Tensor) -> torch.Tensor:
        if self._stream and data.is_cuda:  # Work on a receiver's own stream may have only just freed this memory.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            data = data.to(self.device)
            work = self._group.broadcast(data, 0)
            deadline = time.monotonic() + TIMEOUT.total_seconds()
            while not work.is_completed():  # NCCL's `wait` would neither block nor time out.
                if time.monotonic() > deadline:
                    self._group.abort()
                    raise TimeoutError(f"the other end was silent for {TIMEOUT.total_seconds():.0f} s")
                time.sleep(0.001)
            work.wait()
        return data


def _gloo_group(store: dist.Store, rank: int, size: int, host: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = TIMEOUT
    return gloo(store, rank, size, options)


def _nccl_group(store: dist.Store, rank: int, size: int, host: str) -> Any:
    """Create an NCCL group that is only cleaned up when it fails. By default, torch would end the whole process."""
    rendezvous.prepare_nccl(host)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = 2 * TIMEOUT
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    with _environ_lock:
        previous = os.environ.get(variable, "3")
        os.environ[variable] = "2"
        try:
            return dist.ProcessGroupNCCL(store, rank, size, options)
        finally:
            os.environ[variable] = previous


def _connect(address: str) -> dist.Store:
    host, _, port = address.rpartition(":")
    socket.create_connection((host, int(port)), 10).close()  # This fails fast. The store would retry until its timeout.
    return dist.TCPStore(host, int(port), timeout=TIMEOUT)


def _pack(tensors: Tensors) -> Iterator[_Bucket]:
    layouts: list[list[_Slot]] = []
    start = 0
    for name, tensor in tensors.items():
        if not layouts or start + tensor.nbytes > BUCKET_BYTES:
            layouts.append([])
            start = 0
        dtype = str(tensor.dtype).removeprefix("torch.")
        layouts[-1].append(_Slot(name, dtype, list(tensor.shape), start, start + tensor.nbytes))
        start += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
    for layout in layouts:
        data = torch.empty(layout[-1].end, dtype=torch.uint8)
        for slot in layout:
            data[slot.start : slot.end] = as_bytes(tensors[slot.name])
        yield _Bucket(data, layout)
