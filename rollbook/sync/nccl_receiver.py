"""The end of the `nccl` transport in each worker of an engine. `nccl_transport` describes the protocol."""

import contextlib
import socket
from collections.abc import Generator, Iterator
from dataclasses import asdict, replace

import torch

from rollbook.errors import first_line
from rollbook.policy.checksum import Checksum
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync import connections, nccl_group
from rollbook.sync.buckets import Bucket, Slot
from rollbook.sync.connections import Connection
from rollbook.sync.nccl_transport import Plan, Request

ANSWER_SECONDS = 60.0  # for the trainer to answer a request
MAX_ATTEMPTS = 3  # in a row without a new bucket; the last asks to be served alone, in case other workers are the cause

_groups: dict[str, nccl_group.NcclGroup] = {}  # by id, the one NCCL group that this process keeps between versions


def receive(
    address: str, key: str, version: int, checksum: str | None, explorer_id: str, workers: int, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a version's tensors as they arrive at one of an explorer's `workers`, on `device` or on the host.

    Do not generate with them before the iteration has ended, because only then is the checksum verified. Without an
    announced `checksum`, the sender's is used.
    """
    request = Request(version, explorer_id, workers, nccl_group.gpu_id(device), None, None)
    received, attempts = Checksum(), 0
    while True:
        attempts += 1
        plan = None
        try:
            with contextlib.ExitStack() as sockets:
                trainer = sockets.enter_context(contextlib.closing(Connection.to(address, key)))
                listener = sockets.enter_context(socket.create_server((trainer.local_host, 0)))
                plan = _ask(trainer, request, listener.getsockname()[1] if attempts < MAX_ATTEMPTS else None)
                buckets = _by_nccl(trainer, plan, device) if plan.group_id else _by_chain(trainer, plan, listener, key)
                for index, bucket in enumerate(sockets.enter_context(contextlib.closing(buckets)), plan.start):
                    if index == request.start:  # Another member may have needed earlier buckets.
                        request, attempts = replace(request, start=index + 1), 0
                        for name, tensor in bucket.tensors():
                            received.add(name, tensor)
                            yield name, tensor
            break
        except (RuntimeError, OSError) as error:
            if plan is None or attempts >= MAX_ATTEMPTS:
                cause = first_line(error)
                raise WeightLoadError(f"the trainer at {address} did not send version {version}: {cause}") from error
            request = replace(request, is_retry=True)
    if received.value() != (checksum or plan.checksum):
        raise WeightLoadError(f"the checksum of version {version} from the trainer at {address} does not match")


def _ask(trainer: Connection, request: Request, relay_port: int | None) -> Plan:
    trainer.set_timeout(ANSWER_SECONDS)
    trainer.send(asdict(replace(request, relay_port=relay_port, group_id=next(iter(_groups), None))))
    if (answer := trainer.receive()) is None:
        raise ConnectionError("it no longer holds that version")
    return Plan(**answer | {"layouts": [[Slot(*slot) for slot in layout] for layout in answer["layouts"]]})


def _by_chain(trainer: Connection, plan: Plan, listener: socket.socket, key: str) -> Generator[Bucket, None, None]:
    """Read the buckets from the member before this one, and pass each byte on to the next for as long as that works."""
    with contextlib.ExitStack() as sockets:
        source = Connection.to(plan.upstream, key) if plan.upstream else trainer
        sockets.callback(source.close)
        source.set_timeout(connections.STALL_SECONDS)
        downstream = _accept(listener, key) if plan.has_downstream else None
        listener.close()
        if downstream:
            sockets.callback(downstream.close)
        for layout in plan.layouts[plan.start :]:
            data = torch.empty(layout[-1].end, dtype=torch.uint8)
            unfilled = data.numpy().data
            while unfilled:
                size = source.read_into(unfilled)
                if downstream:
                    try:
                        downstream.write(unfilled[:size])
                    except OSError:  # If it is alive, it will ask the trainer for the rest.
                        downstream.close()
                        downstream = None
                unfilled = unfilled[size:]
            yield Bucket(data, layout)


def _accept(listener: socket.socket, key: str) -> Connection | None:
    """Return the connection of the next member, or None if it does not come. It would then ask the trainer again."""
    listener.settimeout(connections.STALL_SECONDS / 2)  # The member before this one must not give up first.
    try:
        return Connection(listener.accept()[0], key, is_server=True)
    except OSError:
        return None


def _by_nccl(trainer: Connection, plan: Plan, device: torch.device) -> Generator[Bucket, None, None]:
    """Receive the buckets on `device`. The group is kept for the next version only if all of them have arrived."""
    assert plan.group_id
    trainer.set_timeout(nccl_group.TIMEOUT_SECONDS)
    kept = _groups.pop(plan.group_id, None)
    while _groups:
        _groups.popitem()[1].abort()
    group = kept or nccl_group.NcclGroup(plan.group_id, plan.rank, plan.group_size, device, trainer.peer_host)
    try:
        if not kept:
            group.connect([trainer])
        for layout in plan.layouts[plan.start :]:
            data = torch.empty(layout[-1].end, dtype=torch.uint8, device=device)
            group.broadcast(data, [trainer])
            if layout is plan.layouts[-1]:  # The trainer goes on without waiting for the engine to load this bucket.
                trainer.send("received")
            yield Bucket(data, layout)
    except BaseException:
        group.abort()
        raise
    _groups[group.id] = group
