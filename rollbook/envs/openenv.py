"""The `openenv` environment: a client of an OpenEnv server, on which each WebSocket connection is one session.

It speaks the protocol itself, because the `openenv` package cannot be installed beside the current `mcp`.
"""

import asyncio
import contextlib
import functools
import json
import random
import urllib.request
from typing import TYPE_CHECKING, Any

from pydantic import Field, PrivateAttr

from rollbook.envs.remote import ServerUrl, auth_headers
from rollbook.errors import ConfigError, require_extra, suggest
from rollbook.plugins import Options
from rollbook.utils.concurrency import with_timeout

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

MAX_MESSAGE_BYTES = 100 * 2**20
MAX_WAIT = 2.0  # the most seconds between two requests for a session on a full server

Json = dict[str, Any]


class _ServerError(RuntimeError):
    def __init__(self, data: Json) -> None:
        problems = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in data.get("errors", ())]
        self.code, self.details = data.get("code"), "; ".join(problems) or data.get("message")
        super().__init__(f"the OpenEnv server answered {self.code}: {self.details}")


class OpenEnv(Options):
    url: ServerUrl
    action_key: str | None = None  # the action's field that takes the model's text
    observation_key: str | None = None  # the only field of the observation that the model sees
    invalid_action_reward: float = 0.0
    api_key_env: str | None = None
    timeout: float = Field(300.0, gt=0)  # seconds for one reset or step
    _socket: "ClientConnection | None" = PrivateAttr(None)
    _text_field: str | None = PrivateAttr(None)

    def model_post_init(self, _: object) -> None:
        require_extra("websockets", "openenv")

    async def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[object, Json]:
        """Start a session, waiting for as long as the server is full. Its `reset` gets the seed and the task's row."""
        from websockets.asyncio.client import connect

        base_url = self.url.rstrip("/")
        schema = await asyncio.to_thread(_action_schema, base_url, self.api_key_env, self.timeout)
        self._text_field = self._choose_text_field(schema)
        wait = 0.05
        while True:
            await self.close()
            self._socket = await connect(
                f"ws{base_url.removeprefix('http')}/ws",
                additional_headers=auth_headers(self.api_key_env),
                open_timeout=self.timeout,
                ping_timeout=None,  # A server that is busy with a step may not answer pings.
                max_size=MAX_MESSAGE_BYTES,
            )
            try:
                return self._observation(await self._request("reset", {**(options or {}), "seed": seed})), {}
            except _ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
            await asyncio.sleep(random.uniform(0, wait))
            wait = min(2 * wait, MAX_WAIT)

    async def step(self, action: str) -> tuple[object, float, bool, bool, Json]:
        """Play an action. One that does not fit the server's schema is the model's mistake, and it is told so."""
        fields = {self._text_field: action} if self._text_field else _json_object(action)
        if fields is None:
            return "Invalid action: write it as a JSON object.", self.invalid_action_reward, False, False, {}
        try:
            result = await self._request("step", fields)
        except _ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            return f"Invalid action: {error.details}", self.invalid_action_reward, False, False, {}
        return self._observation(result), float(result.get("reward") or 0), bool(result.get("done")), False, {}

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()
            self._socket = None

    async def _request(self, kind: str, data: Json) -> Json:
        from websockets import ConnectionClosed

        if self._socket is None:
            raise RuntimeError("call reset before step")
        with contextlib.suppress(ConnectionClosed):  # A server that refuses a session says why before it hangs up.
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        response = json.loads(await with_timeout(self.timeout, self._socket.recv()))
        if response["type"] == "error":
            raise _ServerError(response["data"])
        result: Json = response["data"]
        return result

    def _choose_text_field(self, schema: Json) -> str | None:
        """Return the field that takes the model's text, or None if the model must write the whole action as JSON."""
        fields = [name for name in schema.get("properties", {}) if name != "metadata"]
        if self.action_key and self.action_key not in fields:
            hint = suggest(self.action_key, fields)
            raise ConfigError(f"The actions of {self.url} have no field '{self.action_key}'. {hint}")
        if self.action_key or len(fields) != 1:
            return self.action_key
        return None if schema["properties"][fields[0]].get("type") in ("array", "object") else fields[0]

    def _observation(self, result: Json) -> object:
        """Return what the model sees. `metadata` is left out, since it may hold the solution."""
        fields = {name: value for name, value in result["observation"].items() if name != "metadata"}
        if self.observation_key is None:
            return next(iter(fields.values())) if len(fields) == 1 else fields
        if self.observation_key not in fields:
            hint = suggest(self.observation_key, fields)
            raise ConfigError(f"The observations of {self.url} have no field '{self.observation_key}'. {hint}")
        return fields[self.observation_key]


@functools.cache
def _action_schema(base_url: str, api_key_env: str | None, timeout: float) -> Json:
    request = urllib.request.Request(f"{base_url}/schema")
    for name, value in auth_headers(api_key_env).items():
        request.add_unredirected_header(name, value)
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            schema: Json = json.load(response)["action"]
    except (OSError, ValueError, KeyError) as error:
        raise ConnectionError(f"no OpenEnv server answers at {request.full_url}: {error}") from error
    return schema


def _json_object(text: str) -> Json | None:
    try:
        value = json.loads(text.removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
