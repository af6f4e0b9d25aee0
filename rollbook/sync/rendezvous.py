"""How processes find each other for torch.distributed, whose own defaults would listen on every interface."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore

from rollbook.errors import ConfigError


def serve(host: str, port: int, timeout: timedelta) -> TCPStore:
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
