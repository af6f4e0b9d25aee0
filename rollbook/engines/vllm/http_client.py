"""A vLLM server, through its token-in, token-out route and its routes for RL."""

import asyncio
import base64
import io
import json
import os
import shlex
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import aiohttp
import numpy as np
from PIL import Image

from rollbook import plugins
from rollbook.config import Config
from rollbook.engines.vllm.engine import SILENCE, Outcomes, RequestRejected, StreamChunk, raise_failure
from rollbook.errors import ConfigError, EngineLost
from rollbook.sync import VLLM_BACKEND, VLLM_EXTENSION, colocation
from rollbook.utils.concurrency import in_thread
from rollbook.utils.polling import Poller

if TYPE_CHECKING:
    from rollbook.engines import VllmEngineConfig

START_TIMEOUT = 900.0  # seconds for a server to come up
_BAD_REQUEST = (400, 413, 422)


class VllmClient:
    def __init__(self, config: Config, options: "VllmEngineConfig", max_model_len: int) -> None:
        self._url, self._key_name = (options.url or "").rstrip("/").removesuffix("/v1"), options.api_key_env
        self._label = f"rollbook-{uuid.uuid4().hex}"  # the server's name for its weights while they are ours
        self._command = command(config, max_model_len)
        key = os.environ.get(options.api_key_env)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # the server closes idle ones after 5 s
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=2**24,  # a line may repeat a whole prompt
        )

    async def open(self, opening: dict[str, Any]) -> None:
        """Take the server over. If an earlier run has changed its weights, it goes back to those on disk."""
        try:
            before = await self._await_start()
            await self._call("collective_rpc", {"method": "rollbook_abandon_update"})
            await self._call("init_weight_transfer_engine", {"init_info": opening})
            raise_failure(await self._outcomes())
            await self._call("update_weight_version", {"new_version": self._label})
            await self.wake()
            if before != "default":
                raise_failure(await self.update({"version": 0}))
            await self._call("inference/v1/generate", {"token_ids": [0], "sampling_params": {"max_tokens": 1}})
        except (RuntimeError, ConfigError) as error:
            raise ConfigError(
                f"At {self._url}: {str(error).rstrip('.')}. Start a server where Rollbook is installed: {self._command}"
            ) from error

    async def stream(
        self, tokens: list[int], images: list[np.ndarray], sampling: dict[str, Any]
    ) -> AsyncGenerator[StreamChunk, None]:
        body: dict[str, Any] = {"token_ids": tokens, "sampling_params": sampling, "stream": True}
        if images:
            body |= {"content_parts": await in_thread(lambda: list(map(_as_part, images))), "return_token_ids": True}
        async with self._request("inference/v1/generate", body, has_images=bool(images)) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise _error(chunk["error"].get("code"), chunk["error"]["message"], bool(images))
                for choice in chunk["choices"]:
                    logprobs = [each["logprob"] for each in (choice["logprobs"] or {}).get("content") or ()]
                    yield StreamChunk(choice["token_ids"], logprobs, chunk.get("prompt_token_ids"))

    async def update(self, weights: dict[str, Any]) -> Outcomes:
        await self._call("pause?mode=abort&clear_cache=true", {})
        await self._call("start_weight_update", {})
        await self._call("update_weights", {"update_info": weights})
        await self._call("finish_weight_update", {})
        await self._call("resume", {})
        return await self._outcomes()

    async def check(self) -> None:
        try:
            label = (await self._call("weight_info"))["weight_version"]
        except RuntimeError as error:
            raise EngineLost(f"The vLLM server at {self._url} has failed: {error}") from error
        if label != self._label:
            cause = "has been restarted" if label == "default" else "has been taken over. Each explorer needs its own"
            raise EngineLost(f"The vLLM server at {self._url} {cause}.")

    async def sleep(self) -> None:
        await self._call("sleep?level=1", {})

    async def wake(self) -> None:
        if (await self._call("is_sleeping"))["is_sleeping"]:
            await self._call("wake_up", {})

    async def close(self) -> None:
        await self._http.close()

    async def _await_start(self) -> str:
        wait = Poller(START_TIMEOUT)
        while True:
            try:
                return str((await self._call("weight_info"))["weight_version"])
            except EngineLost as error:
                if wait.over:
                    raise ConfigError(f"nothing has answered for {START_TIMEOUT:.0f} s") from error
            await asyncio.sleep(wait.pause(f"a vLLM server at {self._url}. Start one with: {self._command}"))

    async def _outcomes(self) -> Outcomes:
        return list((await self._call("collective_rpc", {"method": "rollbook_outcome"}))["results"])

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            async with asyncio.timeout(SILENCE), self._request(route, body) as response:
                return await response.json()
        except TimeoutError as error:
            raise EngineLost(f"The vLLM server at {self._url} has been silent for {SILENCE:.0f} s.") from error

    @asynccontextmanager
    async def _request(
        self, route: str, body: dict[str, Any] | None, has_images: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET if there is no body."""
        try:
            async with self._http.request(
                "GET" if body is None else "POST", f"{self._url}/{route}", json=body
            ) as answer:
                if answer.status == 401:
                    raise ConfigError(f"the server wants a key, so put it in {self._key_name}")
                if not answer.ok:
                    message = f"/{route} gave {answer.status}, {_message(await answer.text())}"
                    raise _error(answer.status, message, has_images)
                yield answer
        except aiohttp.ContentTypeError as error:
            raise RuntimeError(f"/{route} gave no JSON") from error
        except aiohttp.ClientError as error:
            raise EngineLost(f"The vLLM server at {self._url} does not answer: {error}.") from error


def command(config: Config, max_model_len: int) -> str:
    """The one that starts a server for this config."""
    words = [
        *("vllm", "serve", config.model.path or "", "--host", "127.0.0.1", "--max-model-len", str(max_model_len)),
        *("--enable-scale-out", "--logprobs-mode", "processed_logprobs"),
        *("--weight-transfer-config.backend", VLLM_BACKEND, "--worker-extension-cls", VLLM_EXTENSION),
    ]
    if colocation.is_colocated(config):
        words += ["--enable-sleep-mode", "--gpu-memory-utilization", "0.5"]
    if config.model.dtype != "auto":
        words += ["--dtype", config.model.dtype]
    if processor := plugins.build("policy", config.model.policy).processor:
        words += ["--mm-processor-kwargs", json.dumps(processor)]
    return f"VLLM_SERVER_DEV_MODE=1 {shlex.join(words)}"


def _as_part(pixels: np.ndarray) -> dict[str, str]:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return {"type": "image_url", "url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}


def _error(status: int | None, message: str, has_images: bool) -> Exception:
    if has_images and status in _BAD_REQUEST:
        return RequestRejected(f"vLLM refused the request: {message}")
    return RuntimeError(message)


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return text[:200]
