"""How processes find each other for torch.distributed, whose own defaults would listen on every interface."""

import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore

from rollbook.errors import ConfigError

# Else a failure in any NCCL group, such as an explorer's death, has torch end the process some minutes later.
NCCL_SURVIVES_A_PEER = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


def prepare_nccl(peer: str) -> None:
    """Before the first group is made, since the variables are read once."""
    on_loopback = {"NCCL_SOCKET_IFNAME": "lo"} if own_address(peer).startswith("127.") else {}
    for name, value in (NCCL_SURVIVES_A_PEER | on_loopback).items():
        os.environ.setdefault(name, value)


def serve_store(host: str, port: int, timeout: timedelta) -> TCPStore:
    """Port 0 takes a free one."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}: {error}. It must be an address of this machine.") from error
    port = listener.getsockname()[1]
    return TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def own_address(towards: str) -> str:
    """This machine's address on the way to a host. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 1))
        return str(probe.getsockname()[0])
