"""Set up connections for torch.distributed, whose defaults would listen on every network interface."""

import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore

from rollbook.errors import ConfigError

NCCL_TIMEOUT_SECONDS = 60  # for the members of a weight broadcast to connect, and for one bucket
_NCCL_SURVIVES_A_PEER = {
    # Without these two, a failure in any NCCL group, such as an explorer's death, ends the process minutes later.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # This limits only non-blocking communicators, but torch reads it once, in a process's first collective of any kind.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(NCCL_TIMEOUT_SECONDS),
}


def survive_nccl_failures() -> None:
    """Call this before creating the first process group, which is the one that watches all the others for failures."""
    for name, value in _NCCL_SURVIVES_A_PEER.items():
        os.environ.setdefault(name, value)


def prepare_nccl(peer: str) -> None:
    """Set NCCL's environment so that this process survives a dead peer, and uses loopback if the host `peer` does.

    Call this before creating the first process group, because NCCL reads its environment once.
    """
    survive_nccl_failures()
    if local_address(peer).startswith("127."):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens only on `host`. Port 0 picks a free port."""
    try:
        return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}: {error}. It must be an address of this machine.") from error


def serve_store(host: str, port: int, timeout: timedelta) -> TCPStore:
    """Start the TCPStore through which the trainer's ranks find each other."""
    listener = listen(host, port)
    return TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def local_address(towards: str) -> str:
    """Return this machine's address on the route to a host. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 1))
        return str(probe.getsockname()[0])
