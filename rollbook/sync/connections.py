"""The TCP connections of the `nccl` transport, and the run's secret that both ends of each must know.

Each end proves that it knows the secret by signing the other's random challenge, so the secret is never sent. Nothing
else is read or sent before that. What follows is JSON and raw bytes, and is not encrypted.
"""

import contextlib
import hmac
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any, Self

from rollbook.errors import ConfigError
from rollbook.utils import atomic_io

SECRET_VARIABLE = "ROLLBOOK_SYNC_SECRET"
STALL_SECONDS = 10.0  # A peer that neither sends nor takes a byte for this long is dropped.
_MIN_SECRET_LENGTH = 16
_TOKEN_BYTES = 32  # of a challenge, and of a signature


def secret_path(run_dir: Path) -> Path:
    return run_dir / ".sync_secret"


def create_secret(run_dir: Path) -> str:
    """Return the secret in the environment, or else write a new one to a file that only this user can read."""
    if secret := os.environ.get(SECRET_VARIABLE):
        if len(secret) < _MIN_SECRET_LENGTH:
            raise ConfigError(f"{SECRET_VARIABLE} must have at least {_MIN_SECRET_LENGTH} characters.")
        return secret
    secret = secrets.token_hex(_TOKEN_BYTES)
    with atomic_io.atomic_path(secret_path(run_dir)) as partial:
        partial.touch(0o600)
        partial.write_text(secret)
    return secret


def read_secret(run_dir: Path) -> str:
    return os.environ.get(SECRET_VARIABLE) or secret_path(run_dir).read_text()


def key_for(secret: str, address: str) -> str:
    """Return the key of the trainer at `address`. An engine gets only this, so a vLLM server never sees the secret."""
    return hmac.digest(secret.encode(), address.encode(), "sha256").hex()


class Connection:
    """A socket whose other end has proved that it knows the key. Every failure is an OSError."""

    def __init__(self, stream: socket.socket, key: str, is_server: bool) -> None:
        self._socket = stream
        try:
            stream.settimeout(STALL_SECONDS)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.local_host: str = stream.getsockname()[0]
            self.peer_host: str = stream.getpeername()[0]
            self._authenticate(key.encode(), is_server)
        except OSError:
            stream.close()
            raise

    @classmethod
    def to(cls, address: str, key: str) -> Self:
        host, _, port = address.rpartition(":")
        return cls(socket.create_connection((host, int(port)), STALL_SECONDS), key, is_server=False)

    def close(self) -> None:
        self._socket.close()

    def set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: object) -> None:
        encoded = json.dumps(message).encode()
        self.write(memoryview(len(encoded).to_bytes(4, "big") + encoded))

    def receive(self) -> Any:
        return json.loads(self._read(int.from_bytes(self._read(4), "big")))

    def write(self, data: memoryview) -> None:
        while data:  # Unlike `sendall`, this applies the timeout to a stall and not to the whole write.
            data = data[self._socket.send(data) :]

    def read_into(self, buffer: memoryview) -> int:
        """Read what has arrived, which is at least one byte, and return its size."""
        if not (size := self._socket.recv_into(buffer)):
            raise ConnectionError("the other end closed the connection")
        return size

    def is_broken(self) -> bool:
        """Return whether the other end has gone without leaving a message. This does not wait."""
        timeout = self._socket.gettimeout()
        self._socket.setblocking(False)
        try:
            return not self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            self._socket.settimeout(timeout)

    def _read(self, size: int) -> bytes:
        buffer, filled = memoryview(bytearray(size)), 0
        while filled < size:
            filled += self.read_into(buffer[filled:])
        return bytes(buffer)

    def _authenticate(self, key: bytes, is_server: bool) -> None:
        """The client signs first, so that a stranger who connects gets nothing but random bytes."""
        challenge = secrets.token_bytes(_TOKEN_BYTES)
        self._socket.sendall(challenge)
        peer_challenge = self._read(_TOKEN_BYTES)
        challenges = challenge + peer_challenge if is_server else peer_challenge + challenge
        by_server, by_client = (hmac.digest(key, role + challenges, "sha256") for role in (b"server", b"client"))
        if not is_server:
            self._socket.sendall(by_client)
        signature = b""
        with contextlib.suppress(ConnectionError):  # A server hangs up on a wrong signature.
            signature = self._read(_TOKEN_BYTES)
        if not hmac.compare_digest(signature, by_client if is_server else by_server):
            raise PermissionError("the two ends do not have the same secret")
        if is_server:
            self._socket.sendall(by_server)
