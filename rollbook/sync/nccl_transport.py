"""Weights over torch.distributed, in buckets: by NCCL between different GPUs, and else by gloo.

The trainer keeps a copy of each version that may still be asked for, and sends it from threads. Each engine's workers
form a group of their own with it, a link. So an engine can join at any time, and its death breaks no other link.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from rollbook.policy.checksum import Checksum, as_bytes, checksum
from rollbook.policy.state_dict import Tensors, WeightLoadError
from rollbook.sync import rendezvous

log = logging.getLogger(__name__)

BUCKET_BYTES = 2**27  # a larger tensor has a bucket to itself
TIMEOUT = timedelta(seconds=60)  # for one bucket, and for a link's members to meet
_REQUESTS = "requests"
_ALIGNMENT = 16


@dataclass(frozen=True)
class _Bucket:
    data: torch.Tensor
    layout: list[tuple[str, str, list[int], int, int]]  # each tensor's name, dtype, shape, and first and last byte


class Sender:
    def __init__(self, host: str, device: torch.device) -> None:
        self._store, self._device = (
            cast(Any, rendezvous.serve_store(host, 0, TIMEOUT)),
            device,
        )  # its stubs lack `clone`
        self.address = f"{host}:{self._store.port}"
        self._versions: dict[int, list[_Bucket]] = {}
        self._checksums: dict[int, str] = {}
        self._links: dict[str, _Link] = {}  # by the id of the explorer, with which its links' names start
        self._gpu = threading.Lock()  # NCCL may deadlock if two threads use it on one GPU at once
        self._sending: list[threading.Thread] = []
        self._accepting = threading.Thread(target=self._accept, args=(self._store.clone(),), daemon=True)
        self._accepting.start()

    def offer(self, version: int, tensors: Tensors) -> str:
        """Return the checksum of the tensors."""
        self._checksums[version] = checksum(tensors)
        self._versions[version] = list(_pack(tensors))
        return self._checksums[version]

    def keep(self, versions: Collection[int], explorers: Collection[str]) -> None:
        for version in self._versions.keys() - versions:
            del self._versions[version], self._checksums[version]
        for explorer in set(self._links) - set(explorers):
            self._links.pop(explorer, None)

    def close(self) -> None:
        """Transfers under way get a moment to end."""
        self._store.queue_push(_REQUESTS, "null")
        self._accepting.join()
        deadline = time.monotonic() + 5
        for thread in self._sending:
            thread.join(max(0, deadline - time.monotonic()))

    def _accept(self, store: Any) -> None:
        store.set_timeout(timedelta(days=1))  # torch prints a warning at each
        while True:
            with contextlib.suppress(dist.DistStoreError):  # nobody has asked within the time-out
                if (request := json.loads(store.queue_pop(_REQUESTS))) is None:
                    return
                thread = threading.Thread(target=self._send, args=(store.clone(),), kwargs=request, daemon=True)
                thread.start()
                self._sending = [each for each in (*self._sending, thread) if each.is_alive()]

    def _send(self, store: dist.Store, name: str, is_new: bool, workers: int, version: int) -> None:
        store.set_timeout(TIMEOUT)
        explorer = name.partition("/")[0]
        offered_checksum = self._checksums.get(version)
        buckets, link = self._versions.get(version), self._links.pop(explorer, None)
        try:
            if is_new:
                link = _Link(store, name, self._device, 0, 1 + workers)
            possible = buckets is not None and link is not None
            layouts = [(len(each.data), each.layout) for each in buckets or ()] if possible else None
            for rank in range(1, 1 + workers):
                store.queue_push(f"{name}/layouts/{rank}", json.dumps([layouts, offered_checksum]))
            if buckets is not None and link is not None:
                self._links[explorer] = link  # now, since the next request may come as the last bucket arrives
                with self._gpu if link.device.type == "cuda" else contextlib.nullcontext():
                    for bucket in buckets:
                        link.broadcast(bucket.data)
        except (RuntimeError, OSError) as error:
            log.warning("version %d did not reach an explorer: %s", version, _cause(error))


def receive(
    address: str, name: str, version: int, announced: str | None, device: torch.device, worker: int, workers: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors as they arrive. None of them may be sampled from before the iteration has ended.

    They are then verified against the `announced` checksum, or without one against the sender's own.
    A link lasts from one call to the next. After a failure the caller must give another `name`.
    """
    received = Checksum()
    link = _open.pop((address, name), None)
    _open.clear()
    try:
        store = link.store if link else _connect(address)
        if worker == 0:
            request = {"name": name, "is_new": link is None, "workers": workers, "version": version}
            store.queue_push(_REQUESTS, json.dumps(request))
        link = link or _Link(store, name, device, 1 + worker, 1 + workers)
        layouts, offered = json.loads(store.queue_pop(f"{name}/layouts/{1 + worker}"))
        if layouts is None:
            raise ConnectionError("it no longer holds that version, or the connection was reset")
        for size, layout in layouts:
            data = link.broadcast(torch.empty(size, dtype=torch.uint8, device=link.device))
            for key, dtype, shape, start, end in layout:
                tensor = data[start:end].view(getattr(torch, dtype)).view(shape)
                received.add(key, tensor)
                yield key, tensor
    except (RuntimeError, OSError) as error:
        raise WeightLoadError(f"the trainer at {address} did not send version {version}: {_cause(error)}") from error
    if received.value() != (announced or offered):
        raise WeightLoadError(f"the checksum of version {version} from the trainer at {address} does not match")
    _open[address, name] = link


class _Link:
    """The trainer is rank 0."""

    def __init__(self, store: Any, name: str, device: torch.device, rank: int, size: int) -> None:
        self.store, own = store, dist.PrefixStore(name, store)
        own.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
        gpus = own.multi_get([f"gpu/{each}" for each in range(size)])
        if all(gpus) and len(set(gpus)) == size:  # NCCL refuses two ranks on one GPU
            self.device, self._group = device, _nccl(own, rank, size, store.host)
        else:
            self.device, self._group = torch.device("cpu"), _gloo(own, rank, size, rendezvous.own_address(store.host))
        self._stream = torch.cuda.Stream(device) if self.device.type == "cuda" else None  # beside the training's

    def broadcast(self, data: torch.Tensor) -> torch.Tensor:
        if self._stream and data.is_cuda:  # a receiver's memory may have just been freed by work on its own stream
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            work = self._group.broadcast(data := data.to(self.device), 0)
            deadline = time.monotonic() + TIMEOUT.total_seconds()
            while not work.is_completed():  # NCCL's `wait` would neither block nor time out
                if time.monotonic() > deadline:
                    self._group.abort()
                    raise TimeoutError(f"the other end was silent for {TIMEOUT.total_seconds():.0f} s")
                time.sleep(0.001)
            work.wait()
        return data


def _gloo(store: dist.Store, rank: int, size: int, host: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], TIMEOUT
    return gloo(store, rank, size, options)


def _nccl(store: dist.Store, rank: int, size: int, host: str) -> Any:
    """By default, torch ends the whole process when one of its NCCL groups fails. This one is only cleaned up."""
    rendezvous.prepare_nccl(host)
    options, variable = dist.ProcessGroupNCCL.Options(), "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    options._timeout = 2 * TIMEOUT
    with _environment:
        before, os.environ[variable] = os.environ.get(variable, "3"), "2"
        try:
            return dist.ProcessGroupNCCL(store, rank, size, options)
        finally:
            os.environ[variable] = before


def _connect(address: str) -> dist.Store:
    host, _, port = address.rpartition(":")
    socket.create_connection((host, int(port)), 10).close()  # the store would go on trying until its time-out
    return dist.TCPStore(host, int(port), timeout=TIMEOUT)


def _pack(tensors: Tensors) -> Iterator[_Bucket]:
    layouts: list[list[tuple[str, str, list[int], int, int]]] = []
    start = 0
    for name, tensor in tensors.items():
        if not layouts or start + tensor.nbytes > BUCKET_BYTES:
            layouts.append([])
            start = 0
        dtype = str(tensor.dtype).removeprefix("torch.")
        layouts[-1].append((name, dtype, list(tensor.shape), start, start + tensor.nbytes))
        start += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    for layout in layouts:
        data = torch.empty(layout[-1][-1], dtype=torch.uint8)
        for name, _, _, start, end in layout:
            data[start:end] = as_bytes(tensors[name])
        yield _Bucket(data, layout)


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


_open: dict[tuple[str, str], _Link] = {}  # this process's link, if it receives
_environment = threading.Lock()
