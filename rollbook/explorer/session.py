"""The base of `Chat` and `Table`, the objects through which a workflow calls the policy.

Every name on those classes without an underscore is public API. The rest of Rollbook therefore uses a session through
module-level functions: `run_workflow` and `new_executor` here, and `last_stop_string` in `chat.py`.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import numbers
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from rollbook.config import Config
from rollbook.errors import ConfigError, EngineLost
from rollbook.experience import Task, require_finite
from rollbook.explorer.episode import Episode
from rollbook.explorer.turns import within_time_limit
from rollbook.utils.concurrency import SerialExecutor, with_timeout

T = TypeVar("T")

MAX_CALLS_AFTER_END = 100  # A workflow that swallows `Truncated` this often is taken to be in an endless retry loop.


class Truncated(BaseException):
    """Ends an episode whose prompt or response was truncated. `except Exception` cannot swallow it."""


@dataclass(frozen=True)
class SamplingConfig:
    """The settings under which a group's episodes are generated."""

    seed: int
    max_prompt_tokens: int | None
    max_response_tokens: int
    drop_old_turns: bool
    temperature: float
    top_p: float
    top_k: int
    stop: Sequence[str]
    evaluating: bool
    shared_loop: bool
    concurrency: int
    model_name: str
    server_key_variable: str | None  # A launched agent must not inherit it.

    @classmethod
    def of(cls, config: Config, evaluating: bool) -> Self:
        eval_max_tokens = config.evaluation.max_response_tokens if evaluating else None
        return cls(
            seed=config.seed,
            max_prompt_tokens=config.model.max_prompt_tokens,
            max_response_tokens=eval_max_tokens or config.model.max_response_tokens,
            drop_old_turns=config.explorer.drop_old_turns,
            stop=config.explorer.stop,
            evaluating=evaluating,
            shared_loop=config.explorer.shared_loop,
            concurrency=config.explorer.concurrency,
            model_name=Path(config.model.path or "policy").name,
            server_key_variable=config.serve.api_key_env,
            **config.sampling(evaluating),
        )

    def for_one_call(self, temperature: float | None, max_tokens: int | None, stop: str | Sequence[str] | None) -> Self:
        """Return these settings with the options of one call. Raise ValueError if one of them is invalid."""
        if temperature is not None and require_finite("temperature", temperature) < 0:
            raise ValueError(f"temperature must be at least 0, not {temperature}")
        if max_tokens is not None and not (isinstance(max_tokens, numbers.Integral) and max_tokens >= 1):
            raise ValueError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r:.60}")
        stop_strings = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(string, str) and string for string in stop_strings):
            raise ValueError(f"stop must be a string that is not empty, or a list of them, not {stop!r:.60}")
        return dataclasses.replace(
            self,
            temperature=self.temperature if temperature is None else float(temperature),
            max_response_tokens=int(max_tokens or self.max_response_tokens),
            stop=(*self.stop, *stop_strings),
        )

    def seed_for(self, episode_id: str, key: object) -> int:
        """Return the sampling seed for one turn or seat of an episode."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}:{episode_id}:{key}".encode()).digest()[:8])


def engine_failure(error: Exception) -> ConfigError | EngineLost | None:
    """Return what ends the explorer after the engine has raised `error`, or None if only the request was invalid."""
    if isinstance(error, ConfigError | EngineLost):
        return error
    if isinstance(error, ValueError):
        return None
    failure = EngineLost(f"The engine failed with {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure


class EpisodeSession(ABC):
    """One run of a workflow. `member` is its index in the group, and `info` is stored with each of its records."""

    def __init__(self, sampling: SamplingConfig, task_id: str, group_id: str, member: int) -> None:
        self.info: dict[str, Any] = {}  # JSON that is stored with each record of the episode.
        self.member = member  # The index of this run of the workflow in its group.
        self.episode_id = f"{group_id}/{member}"  # The group's id and `member`, joined by a slash.
        self.evaluating = sampling.evaluating  # Whether the task is a held-out one.
        self._sampling, self._task_id = sampling, task_id
        self._engine_loop = asyncio.get_running_loop()
        self._engine_error: Exception | None = None  # It ends the explorer, whatever the workflow catches.
        self._call_lock = asyncio.Lock()
        self._running_calls: set[asyncio.Task[object]] = set()
        self._calls_after_end = 0
        self._closed = False
        self._abandoned = self._engine_loop.create_future()

    @abstractmethod
    def _episodes(self) -> list[Episode]:
        """Return the episodes recorded so far, however the workflow ended."""

    @abstractmethod
    def _apply_result(self, episodes: list[Episode], result: object) -> None:
        """Add the workflow's return value to its episodes. Raise if the workflow left them incomplete."""

    def _seed(self, key: object) -> int:
        return self._sampling.seed_for(self.episode_id, key)

    def _ended(self) -> bool:
        return self._closed or self._engine_error is not None

    def _engine_failed(self, error: Exception) -> BaseException:
        """Return what the workflow's call should raise after the engine has raised `error`.

        A ValueError means that the request was invalid, which is the workflow's failure. Any other error is the
        engine's own. The workflow is then unwound as after a truncation, and its episode is discarded.
        """
        if not (failure := engine_failure(error)):
            return error
        self._engine_error = failure
        return Truncated()

    async def _call_on_engine_loop(
        self, function: Callable[..., Awaitable[T]], *arguments: object, in_order: bool = True
    ) -> T:
        """Run `function` on the engine's event loop, which may not be the workflow's. Calls `in_order` take turns."""
        if self._ended():
            self._calls_after_end += 1
            if self._calls_after_end == MAX_CALLS_AFTER_END and not self._closed:
                self._engine_loop.call_soon_threadsafe(self._abandoned.set_result, None)
            if self._calls_after_end >= MAX_CALLS_AFTER_END:
                await asyncio.sleep(3600)
            raise Truncated

        async def tracked_call() -> T:
            call = asyncio.current_task()
            assert call
            self._running_calls.add(call)
            try:
                async with self._call_lock if in_order else contextlib.nullcontext():
                    if self._ended():
                        raise Truncated
                    return await function(*arguments)
            finally:
                self._running_calls.discard(call)

        if asyncio.get_running_loop() is self._engine_loop:
            return await tracked_call()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(tracked_call(), self._engine_loop))

    async def _unless_abandoned(self, workflow: Awaitable[object]) -> object:
        """Return the workflow's result. One that swallows `Truncated` endlessly is left asleep, and this raises it."""
        running = asyncio.ensure_future(workflow)
        try:
            await asyncio.wait([running, self._abandoned], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if unfinished := running.cancel():
                running.add_done_callback(lambda _: running.cancelled() or running.exception())
        if unfinished:
            raise Truncated
        return running.result()

    async def _close(self) -> None:
        """Abort the engine calls that the workflow left running when it ended or timed out."""
        self._closed = True
        if calls := set(self._running_calls):
            for call in calls:
                if not call.cancelling():
                    call.cancel()
            await asyncio.wait(calls)


Workflow = Callable[[Task, EpisodeSession], Awaitable[object]]


async def run_workflow(
    workflow: Workflow,
    task: Task,
    session: EpisodeSession,
    timeout: float,
    seconds_waited: Callable[[], float] = lambda: 0.0,
) -> list[Episode]:
    """Run a workflow once and return at least one episode. If the workflow failed, each episode holds the error."""
    result, error = None, None
    try:
        running = with_timeout(None, session._unless_abandoned(workflow(task, session)))
        result = await within_time_limit(running, timeout, seconds_waited)
    except* Truncated:
        pass
    except* Exception as errors:
        error = errors.exceptions[0] if len(errors.exceptions) == 1 else errors
    finally:
        await session._close()
    if session._engine_error:
        raise session._engine_error
    episodes: list[Episode] = []
    try:
        episodes = session._episodes()
        if any(record.truncate_status for episode in episodes for record in episode.records):
            error = None  # The workflow swallowed `Truncated` and then failed, so the truncation is the real cause.
        if error is None:
            session._apply_result(episodes, result)
    except Exception as invalid_result:
        error = invalid_result
    episodes = episodes or [Episode(session.episode_id)]
    for episode in episodes:
        episode.error = error
    return episodes


def new_executor(session: EpisodeSession) -> SerialExecutor:
    """Return an executor for the calls to one environment or tool, which follows `explorer.shared_loop`."""
    return SerialExecutor(session._sampling.shared_loop)
