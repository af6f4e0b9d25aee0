"""Wake a worker on this machine as soon as the buffer has news for it, so that it need not wait for its next poll.

A ring is only a hint. Workers still poll, and across machines or on systems other than Linux they rely on that alone.
"""

import asyncio
import contextlib
import select
import socket
import weakref
from collections.abc import Coroutine, Iterable
from typing import Any


class Doorbell:
    """A worker's wake-up socket. Other workers signal it with `ring`."""

    def __init__(self, worker_id: str) -> None:
        self._socket = _new_socket()
        weakref.finalize(self, self._socket.close)
        with contextlib.suppress(OSError):
            self._socket.bind(_address(worker_id))

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until a ring. A ring that came since the previous wait ends this one at once."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.poll(1000 * seconds)
        self._clear()

    async def interrupt(self, pause: Coroutine[Any, Any, None]) -> None:
        """Await `pause`, and cancel it if a ring comes first."""
        loop = asyncio.get_running_loop()
        pausing = asyncio.create_task(pause)
        loop.add_reader(self._socket, pausing.cancel)
        try:
            await asyncio.wait([pausing])
        finally:
            loop.remove_reader(self._socket)
            pausing.cancel()
        self._clear()
        if not pausing.cancelled():
            pausing.result()

    def _clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._socket.recv(1):
                pass


def ring(worker_ids: Iterable[str]) -> None:
    with _new_socket() as sender:
        for worker_id in worker_ids:
            with contextlib.suppress(OSError):  # The worker is elsewhere, has ended, or has unanswered rings already.
                sender.sendto(b"!", _address(worker_id))


def _new_socket() -> socket.socket:
    datagrams = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagrams.setblocking(False)
    return datagrams


def _address(worker_id: str) -> str:
    """Return an address in Linux's abstract socket namespace, where a killed worker leaves no file behind."""
    return f"\0rollbook-{worker_id}"
