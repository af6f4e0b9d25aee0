"""The routes that only `rollbook serve` has: /v1/episodes and /v1/rewards. Both need the server's key."""

import asyncio
import functools
import secrets
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from rollbook.coordinator.workers import Worker
from rollbook.experience import require_finite
from rollbook.serving import episodes
from rollbook.serving.access import ServerKey, hash_key, new_episode_key
from rollbook.serving.app import api_key, read_json
from rollbook.serving.backend import Refusal
from rollbook.serving.dialect import validate

MAX_NAME_LENGTH = 256


def check_name(name: str) -> str:
    """Return the id of an episode, a task or a group, if it is valid."""
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise Refusal(f"An id must be 1 to {MAX_NAME_LENGTH} printable characters")
    return name


Name = Annotated[str, AfterValidator(check_name)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _EpisodeBody(_Body):
    id: Name | None = None
    task_id: Name | None = None
    group: Name | None = None


class _RewardBody(_Body):
    id: Name
    reward: Annotated[float, BeforeValidator(functools.partial(require_finite, "it"))]


def episode_router(worker: Worker, server_key: ServerKey, timeout: float, on_reward: Callable[[], None]) -> APIRouter:
    router = APIRouter()

    async def require_server_key(request: Request) -> None:
        key = api_key(request)
        if server_key.accepts(key, request.headers):
            return
        if await asyncio.to_thread(worker.storage.read, episodes.find_by_key, hash_key(key)):
            raise Refusal("An episode's key cannot open episodes or give rewards.", 403, "permission_denied")
        raise Refusal("The API key is not the server's.", 401, "invalid_api_key")

    @router.post("/v1/episodes")
    async def open_episode(request: Request) -> dict[str, str]:
        await require_server_key(request)
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        body = validate(_EpisodeBody, await read_json(request) if has_body else {})
        key = new_episode_key()
        episode = episodes.NewEpisode(body.id or new_episode_id(), hash_key(key), body.task_id, body.group)
        await worker.write(episodes.open_episode, episode, timeout)
        return {"id": episode.id, "key": key}

    @router.post("/v1/rewards")
    async def reward(request: Request) -> dict[str, str | float]:
        await require_server_key(request)
        body = validate(_RewardBody, await read_json(request))
        episode_id = await worker.write(episodes.put_reward, body.id, body.reward)
        on_reward()
        return {"id": episode_id, "reward": body.reward}

    return router


def new_episode_id() -> str:
    return f"episode-{secrets.token_hex(12)}"
