"""The routes that every endpoint has, and what they share: keys, limits, errors and clients that disconnect."""

import asyncio
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

import pydantic
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rollbook.errors import MASK, RollbookError
from rollbook.serving import anthropic, openai, responses
from rollbook.serving.backend import Backend, Call, Completion, Refusal, ServedEpisode
from rollbook.serving.dialect import Body, Event, parse

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
MAX_BODY_DEPTH = 128  # This is above the depth of any tool call that a client is given and may send back.
MAX_CALLS = 1024  # the calls that may be waiting or generating at once
_MIN_SECRET_LENGTH = 20  # A shorter key may be a placeholder that is also an ordinary word.
_UNSUPPORTED_CODES = ("unknown_parameter", "unsupported_parameter", "invalid_value")
_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": openai.ChatCompletionsBody,
    "/v1/responses": responses.ResponsesBody,
    "/v1/messages": anthropic.MessagesBody,
}


def create_app(backend: Backend, max_calls: int = MAX_CALLS) -> FastAPI:
    """Return the app. A route that is added to it can raise `Refusal`, and use `api_key` and `read_json`."""
    app = FastAPI(openapi_url=None)
    # Only an error that falls through to `Exception` is also logged.
    for error_type in (Refusal, RollbookError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _error_response)
    routes = _Routes(backend, max_calls)
    for path in _BODIES:
        app.add_api_route(path, routes.generate, methods=["POST"])
    app.add_api_route("/v1/messages/count_tokens", routes.count_tokens, methods=["POST"])
    app.add_api_route("/v1/models", routes.models)
    return app


def api_key(request: Request) -> str:
    """Return the key that either SDK sends, or "" if there is none."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return request.headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")


async def read_json(request: Request) -> dict[str, Any]:
    """Return the request's body, which must be a JSON object of at most MAX_BODY_BYTES."""
    too_large = Refusal(f"The request is larger than {MAX_BODY_BYTES:,} bytes.", 413, "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    if len(key := api_key(request)) >= _MIN_SECRET_LENGTH:  # An agent that lists its environment would record its key.
        data = data.replace(key.encode(), MASK.encode())
    try:
        body = json.loads(data.decode("utf-8-sig"), parse_float=_finite_number, parse_constant=_finite_number)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal("The request must be a JSON object.")
    if _is_too_nested(body):
        raise Refusal(f"The request is nested more than {MAX_BODY_DEPTH} deep.")
    return body


def _finite_number(text: str) -> float:
    """Parse a number. Python's parser would also accept NaN and infinity, which could not be sent back or stored."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.80} is not a finite number.")
    return number


def _is_too_nested(body: object) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_BODY_DEPTH):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)


class _Routes:
    def __init__(self, backend: Backend, max_calls: int) -> None:
        self._backend, self._max_calls, self._running = backend, max_calls, 0

    async def generate(self, request: Request) -> Response:
        episode = await self._episode(request)
        with self._place_in_queue():
            body = parse(_BODIES[request.url.path], await read_json(request))
            is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
            call = dataclasses.replace(body.to_call(), is_retry=is_retry)
            completion = await _complete_while_connected(request, episode, call)
        model = body.model or self._backend.model_name
        if body.stream:
            return Response("".join(map(_server_sent, body.events(completion, model))), media_type="text/event-stream")
        return _json_response(body.response(completion, model))

    async def count_tokens(self, request: Request) -> Response:
        episode = await self._episode(request)
        with self._place_in_queue():
            call = parse(anthropic.MessagesBody, await read_json(request)).to_call()
            return _json_response(anthropic.token_count(await episode.count_tokens(call)))

    async def models(self, request: Request) -> Response:
        await self._episode(request)
        dialect = anthropic if _speaks_anthropic(request) else openai
        return _json_response(dialect.model_list(self._backend.model_name))

    def _episode(self, request: Request) -> Awaitable[ServedEpisode]:
        return self._backend.episode(api_key(request), request.headers)

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._running >= self._max_calls:
            raise Refusal(f"{self._max_calls} calls are already waiting. Try again soon.", 429, "rate_limit_exceeded")
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1


async def _complete_while_connected(request: Request, episode: ServedEpisode, call: Call) -> Completion:
    """Return the call's completion. If the client disconnects first, cancel or discard the call."""
    completing = asyncio.ensure_future(episode.complete(call))
    disconnect = asyncio.ensure_future(request.receive())  # The body has been read, so nothing else can arrive.
    try:
        await asyncio.wait([completing, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        is_connected = disconnect.cancel()
        is_delivered = is_connected and completing.done()
        if not is_delivered:
            completing.cancel()
            [outcome] = await asyncio.gather(completing, return_exceptions=True)
            if isinstance(outcome, Completion):
                await episode.discard(outcome.id)
    if not is_delivered:
        raise ClientDisconnect
    return completing.result()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{request.method} {request.url.path}: {error.detail}.", error.status_code)
    elif isinstance(error, RollbookError):
        error = Refusal(str(error), 503)
    refusal = error if isinstance(error, Refusal) else Refusal(f"The server failed with {type(error).__name__}.", 500)
    if refusal.code in _UNSUPPORTED_CODES:
        _warn_once(str(refusal))
    dialect = anthropic if _speaks_anthropic(request) else openai
    response = _json_response(dialect.error_body(refusal), refusal.status)
    if refusal.status == 429:
        response.headers["retry-after"] = "1"
    elif refusal.status < 500:  # The SDKs would otherwise retry a 409.
        response.headers["x-should-retry"] = "false"
    return response


@functools.lru_cache(64)
def _warn_once(problem: str) -> None:
    """An agent may catch the error and carry on, and its low rewards would then have no visible cause."""
    log.warning("An agent's request was refused: %r", problem)


def _speaks_anthropic(request: Request) -> bool:
    return request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def _json_response(body: object, status: int = 200) -> Response:
    return Response(_to_json(body), status, media_type="application/json")


def _server_sent(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = getattr(event, "type", None)
    return (f"event: {name}\n" if name else "") + f"data: {_to_json(event)}\n\n"


def _to_json(body: object) -> str:
    """Encode in ASCII, so that neither a lone surrogate nor an unusual line break can harm the response."""

    def as_dict(model: pydantic.BaseModel) -> object:
        return model.model_dump(by_alias=True, exclude_unset=True)

    return json.dumps(body, default=as_dict)
