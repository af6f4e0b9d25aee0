"""The explorer's loopback server, through which the agents that its workflows launch reach their own episodes."""

import asyncio
import contextlib
import importlib
import os
import secrets
import socket
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from rollbook.explorer.session import SamplingConfig
from rollbook.serving.access import hash_key
from rollbook.serving.backend import Refusal, ServedEpisode
from rollbook.utils.concurrency import in_thread, on_loop

HOST = "127.0.0.1"
CALLS_PER_EPISODE = 4  # The queue has places for this many calls of every episode that may run at once.


@dataclass(frozen=True)
class Endpoint:
    """Where an agent reaches one episode. `url` is OpenAI's base URL, and Anthropic's is the same without `/v1`."""

    url: str
    key: str = field(repr=False)
    _server_key_variable: str | None = field(default=None, repr=False)

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that send either SDK here. They also hide the key of `rollbook serve`."""
        not_proxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
        return {
            **({self._server_key_variable: ""} if self._server_key_variable else {}),
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.url),
            "ANTHROPIC_BASE_URL": self.url.removesuffix("/v1"),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), self.key),
            "OPENAI_AGENTS_DISABLE_TRACING": "1",  # That SDK would upload each conversation to OpenAI.
            **dict.fromkeys(("NO_PROXY", "no_proxy"), not_proxied),
        }


class LoopbackServer:
    """The backend of launched agents. It starts listening at its first use, and stops with its event loop."""

    def __init__(self, sampling: SamplingConfig) -> None:
        self.model_name = sampling.model_name
        self._max_calls = CALLS_PER_EPISODE * sampling.concurrency
        self.episodes: dict[str, ServedEpisode] = {}  # by the hash of their key, so a lookup's time reveals nothing
        self._port: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._serving = asyncio.ensure_future(self._serve())

    async def episode(self, key: str, headers: Mapping[str, str]) -> ServedEpisode:
        if episode := self.episodes.get(hash_key(key)):
            return episode
        raise Refusal("The API key belongs to no running episode.", 401, "invalid_api_key")

    async def url(self) -> str:
        return f"http://{HOST}:{await asyncio.shield(self._port)}/v1"

    async def _serve(self) -> None:
        try:
            app = await in_thread(lambda: importlib.import_module("rollbook.serving.app"))  # The SDKs take seconds.
            from rollbook.serving.server import listening

            application = app.create_app(self, max(self._max_calls, app.MAX_CALLS))
            async with listening(application, socket.create_server((HOST, 0))) as port:
                self._port.set_result(port)
                await asyncio.Event().wait()
        except Exception as error:
            self._port.set_exception(error)
        finally:
            del _servers[asyncio.get_running_loop()]


_servers: dict[asyncio.AbstractEventLoop, LoopbackServer] = {}


@contextlib.asynccontextmanager
async def open_endpoint(
    episode: ServedEpisode, sampling: SamplingConfig, engine_loop: asyncio.AbstractEventLoop
) -> AsyncIterator[Endpoint]:
    """Serve an episode on the engine's loop, under a new key that works until the block ends."""

    async def start() -> tuple[LoopbackServer, str]:
        server = _servers[engine_loop] = _servers.get(engine_loop) or LoopbackServer(sampling)
        return server, await server.url()

    server, url = await on_loop(engine_loop, start())
    key = f"rollbook-{secrets.token_hex(24)}"
    server.episodes[hash_key(key)] = episode
    try:
        yield Endpoint(url, key, sampling.server_key_variable)
    finally:
        del server.episodes[hash_key(key)]
