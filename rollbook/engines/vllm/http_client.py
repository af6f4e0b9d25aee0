"""Drive a vLLM server through its token-in, token-out route and its weight-update routes."""

import asyncio
import json
import os
import shlex
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import numpy as np

from rollbook import plugins
from rollbook.config import Config
from rollbook.engines.vllm.engine import (
    HF_FORMAT_ARGUMENTS,
    TIMEOUT_SECONDS,
    Outcomes,
    RequestRejected,
    StreamChunk,
    raise_worker_error,
)
from rollbook.errors import ConfigError, EngineLost
from rollbook.media import png_data_url
from rollbook.sync import VLLM_BACKEND, VLLM_EXTENSION, colocation
from rollbook.utils.concurrency import in_thread
from rollbook.utils.polling import Poller

STARTUP_SECONDS = 900.0  # how long an explorer waits for a server to come up
_BAD_REQUEST_STATUSES = (400, 413, 422)


class VllmClient:
    def __init__(self, config: Config, url: str, api_key_env: str, max_model_len: int) -> None:
        self._url = url
        self._api_key_env = api_key_env
        self._label = f"rollbook-{uuid.uuid4().hex}"  # The server reports this as its weight version while we own it.
        self._command = server_command(config, max_model_len)
        key = os.environ.get(api_key_env)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # The server's own limit is 5 s.
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=2**24,  # One line of a stream may repeat a whole prompt.
        )

    async def open(self, init_info: dict[str, Any]) -> None:
        """Take control of the server. If an earlier run has changed its weights, restore those on disk."""
        try:
            previous_label = await self._await_start()
            await self.call_workers("rollbook_abandon_update")
            await self._call("init_weight_transfer_engine", {"init_info": init_info})
            raise_worker_error(await self.call_workers("rollbook_outcome"))
            await self._call("update_weight_version", {"new_version": self._label})
            await self.wake()
            if previous_label != "default":
                raise_worker_error(await self.update({"version": 0}))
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
            body |= {"content_parts": await in_thread(lambda: list(map(_image_part, images))), "return_token_ids": True}
        async with self._request("inference/v1/generate", body, has_images=bool(images)) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise _request_error(chunk["error"].get("code"), chunk["error"]["message"], bool(images))
                for choice in chunk["choices"]:
                    logprobs = [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content") or ()]
                    yield StreamChunk(choice["token_ids"], logprobs, chunk.get("prompt_token_ids"))

    async def update(self, weights: dict[str, Any]) -> Outcomes:
        await self._call("pause?mode=abort&clear_cache=true", {})
        await self._call("start_weight_update", {})
        await self._call("update_weights", {"update_info": weights})
        await self._call("finish_weight_update", {})
        await self._call("resume", {})
        return await self.call_workers("rollbook_outcome")

    async def call_workers(self, method: str) -> list[Any]:
        return list((await self._call("collective_rpc", {"method": method}))["results"])

    async def check(self) -> None:
        try:
            label = (await self._call("weight_info"))["weight_version"]
        except RuntimeError as error:
            raise EngineLost(f"The vLLM server at {self._url} has failed: {error}") from error
        if label != self._label:
            cause = "has been restarted" if label == "default" else "has been taken over. Each explorer needs its own"
            raise EngineLost(f"The vLLM server at {self._url} {cause}.")

    async def sleep(self, level: int) -> None:
        await self._call(f"sleep?level={level}", {})

    async def wake(self) -> None:
        if (await self._call("is_sleeping"))["is_sleeping"]:
            await self._call("wake_up", {})

    async def close(self) -> None:
        await self._http.close()

    async def _await_start(self) -> str:
        """Wait until the server answers, and return the label of its weights."""
        poller = Poller(STARTUP_SECONDS)
        while True:
            try:
                return str((await self._call("weight_info"))["weight_version"])
            except EngineLost as error:
                if poller.expired:
                    raise ConfigError(f"nothing has answered for {STARTUP_SECONDS:.0f} s") from error
            await asyncio.sleep(poller.next_delay(f"a vLLM server at {self._url}. Start one with: {self._command}"))

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._request(route, body) as response:
                return await response.json()
        except TimeoutError as error:
            raise EngineLost(f"The vLLM server at {self._url} has been silent for {TIMEOUT_SECONDS:.0f} s.") from error

    @asynccontextmanager
    async def _request(
        self, route: str, body: dict[str, Any] | None, has_images: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a POST, or a GET if there is no body, and turn HTTP errors into the engine's exceptions."""
        method = "GET" if body is None else "POST"
        try:
            async with self._http.request(method, f"{self._url}/{route}", json=body) as response:
                if response.status == 401:
                    raise ConfigError(f"the server requires an API key, so put it in {self._api_key_env}")
                if not response.ok:
                    message = f"/{route} gave {response.status}, {_error_message(await response.text())}"
                    raise _request_error(response.status, message, has_images)
                yield response
        except aiohttp.ContentTypeError as error:
            raise RuntimeError(f"/{route} gave no JSON") from error
        except aiohttp.ClientError as error:
            raise EngineLost(f"The vLLM server at {self._url} does not answer: {error}.") from error


def server_command(config: Config, max_model_len: int) -> str:
    """Return the shell command that starts a vLLM server for this config."""
    words = ["vllm", "serve", config.model.path or "", "--host", "127.0.0.1", "--max-model-len", str(max_model_len)]
    words += ["--enable-scale-out", "--logprobs-mode", "processed_logprobs"]
    words += ["--weight-transfer-config.backend", VLLM_BACKEND, "--worker-extension-cls", VLLM_EXTENSION]
    for name in HF_FORMAT_ARGUMENTS:
        words += [f"--{name.replace('_', '-')}", "hf"]
    if config.model.trust_remote_code:
        words.append("--trust-remote-code")
    if colocation.is_colocated(config):
        words += ["--enable-sleep-mode", "--gpu-memory-utilization", "0.5"]
    if config.model.dtype != "auto":
        words += ["--dtype", config.model.dtype]
    if processor := plugins.build("policy", config.model.policy).processor:
        words += ["--mm-processor-kwargs", json.dumps(processor)]
    return f"VLLM_SERVER_DEV_MODE=1 {shlex.join(words)}"


def _image_part(pixels: np.ndarray) -> dict[str, str]:
    return {"type": "image_url", "url": png_data_url(pixels, compress_level=1)}


def _request_error(status: int | None, message: str, has_images: bool) -> Exception:
    if has_images and status in _BAD_REQUEST_STATUSES:
        return RequestRejected(f"vLLM refused the request: {message}")
    return RuntimeError(message)


def _error_message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return text[:200]
