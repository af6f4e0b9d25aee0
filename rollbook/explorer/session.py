"""What a workflow holds beside its task: one attempt's link to the policy, and the records that come of it."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.config import Config
from rollbook.errors import ConfigError, EngineLost
from rollbook.explorer.episode import Episode

MAX_SWALLOWED = 100  # cut-offs, after which a workflow is taken to be in an endless retry loop


class Truncated(BaseException):
    """Ends an episode whose prompt or reply was cut. It is no Exception, so `except Exception` cannot swallow it."""


@dataclass(frozen=True)
class SamplingConfig:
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

    @classmethod
    def of(cls, config: Config, evaluating: bool) -> "SamplingConfig":
        """Each setting comes from the first of these sections that has it set."""
        sections = [config.evaluation] * evaluating + [config.explorer, config.model, config]
        given = {name: [getattr(each, name, None) for each in sections] for name in cls.__dataclass_fields__}
        found: Any = {name: next((value for value in own if value is not None), None) for name, own in given.items()}
        return cls(**found | {"evaluating": evaluating})


class EpisodeSession(ABC):
    """`info` is stored with every record. `member` is this attempt's place in its group."""

    def __init__(self, settings: SamplingConfig, task_id: str, episode_id: str) -> None:
        self.info: dict[str, Any] = {}
        self.episode_id, self.member = episode_id, int(episode_id.rpartition("/")[2])
        self.evaluating = settings.evaluating
        self._settings, self._task_id = settings, task_id
        self._loop, self._lock = asyncio.get_running_loop(), asyncio.Lock()
        self._turns: set[asyncio.Task[Any]] = set()
        self._closed, self._refusals = False, 0
        self._abandoned = self._loop.create_future()
        self._engine_error: Exception | None = None  # It ends the explorer, whatever the workflow catches.

    @abstractmethod
    def _episodes(self) -> list[Episode]:
        """What has been recorded, however the workflow ended."""

    @abstractmethod
    def _conclude(self, episodes: list[Episode], result: Any) -> None:
        """Add what a workflow that did not fail has returned. Raises if the workflow has left something out."""

    def _seed(self, turn: object) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._settings.seed}:{self.episode_id}:{turn}".encode()).digest()[:8])

    def _ended(self) -> bool:
        return self._closed or self._engine_error is not None

    def _engine_failed(self, error: Exception) -> BaseException:
        """Return what the workflow's call should raise after the engine has raised `error`.

        A ValueError means that the request was invalid, which is the workflow's failure. Any other error is the
        engine's own. The workflow is then unwound as after a truncation, and its episode is discarded.
        """
        if isinstance(error, ConfigError | EngineLost):
            self._engine_error = error
        elif isinstance(error, ValueError):
            return error
        else:
            self._engine_error = EngineLost(f"The engine failed with {type(error).__name__}: {error}")
            self._engine_error.__cause__ = error
        return Truncated()

    async def _take_turn(self, turn: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Run on the engine's loop, whichever the workflow is on, after any turn that came before."""

        if self._ended():
            self._refusals += 1
            if self._refusals == MAX_SWALLOWED and not self._closed:
                self._loop.call_soon_threadsafe(self._abandoned.set_result, None)
            if self._refusals >= MAX_SWALLOWED:
                await asyncio.sleep(3600)
            raise Truncated

        async def in_order() -> Any:
            self._turns.add(task := asyncio.current_task())  # type: ignore[arg-type]
            try:
                async with self._lock:
                    if self._ended():
                        raise Truncated
                    return await turn(*arguments)
            finally:
                self._turns.discard(task)

        if asyncio.get_running_loop() is self._loop:
            return await in_order()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(in_order(), self._loop))

    async def _watch(self, workflow: Awaitable[Any]) -> Any:
        """The workflow's result, unless it swallows cut-offs without end. It is then left asleep."""
        playing = asyncio.ensure_future(workflow)
        try:
            await asyncio.wait([playing, self._abandoned], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if unfinished := playing.cancel():
                playing.add_done_callback(lambda _: playing.cancelled() or playing.exception())
        if unfinished:
            raise Truncated
        return playing.result()

    async def _close(self) -> None:
        """Abort what a workflow that has ended or timed out left running."""
        self._closed = True
        if running := set(self._turns):
            for task in running:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(running)
