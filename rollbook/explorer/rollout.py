"""From a task to its group: run the workflow's episodes, and judge those that finish.

Which workflow plays a task: the one that its row names, that of its set, or the explorer's.
"""

import asyncio
import functools
import inspect
import logging
import resource
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from rollbook import plugins
from rollbook.buffer.write import check_size
from rollbook.config import Config
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.engines.base import Engine, LanguageEngine
from rollbook.errors import StorageError
from rollbook.experience import TOKEN_ARRAYS, Group, Task, source_of
from rollbook.explorer.chat import Chat
from rollbook.explorer.episode import Episode
from rollbook.explorer.game_session import Table
from rollbook.explorer.rewards.runner import RewardManager, RewardRunner
from rollbook.explorer.session import EpisodeSession, SamplingConfig, Truncated
from rollbook.policy.tokenizer import abridge
from rollbook.utils import concurrency
from rollbook.utils.concurrency import with_retries

Workflow = Callable[[Task, EpisodeSession], Awaitable[Any]]


class Playbook:
    def __init__(self, config: Config) -> None:
        sets = (each for each in (*config.tasks.sources, *config.evaluation.sets) if each.workflow is not None)
        self._specs = {"": config.explorer.workflow} | {each.name: each.workflow for each in sets}
        self._place = concurrency.on_shared_loop if config.explorer.shared_loop else concurrency.on_own_loop
        self._built = functools.cache(self._build)
        for name in self._specs:  # so that one which cannot start fails before any task
            self._built(name, None)

    def workflow(self, task: Task) -> Workflow:
        name = source_of(task)
        name = name if name in self._specs else ""
        is_configured = task.workflow == plugins.split("workflow", self._specs[name])[0]
        return self._built(name, None if is_configured else task.workflow)

    def _build(self, set_name: str, named: str | None) -> Workflow:
        """A user's own is kept off the explorer's loop."""
        spec = self._specs[set_name] if named is None else named
        workflow: Workflow = plugins.build("workflow", spec)
        if ":" not in plugins.split("workflow", spec)[0]:
            return workflow

        async def run(task: Task, chat: EpisodeSession) -> Any:
            if not inspect.isawaitable(playing := workflow(task, chat)):
                raise TypeError("a workflow must be an `async def` function")
            return await playing

        return lambda task, chat: self._place(run(task, chat))


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    group: Group | None  # None if no episode got as far as a model call
    failures: list[EpisodeFailure]
    succeeded: bool  # some episode neither failed nor was cut off


@dataclass(frozen=True)
class Played:
    """A task's episodes before the rewards that take a whole group have run."""

    task: Task
    group_id: str
    episodes: list[Episode]


class RolloutRunner:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._explorer, self._engine = config, config.explorer, engine
        self.rewards, self._playbook = RewardManager(config), Playbook(config)
        _allow_open_files(4 * config.explorer.concurrency + 1024)  # an episode's own event loop takes three
        self._slots = asyncio.Semaphore(config.explorer.concurrency)
        self.unfinished = 0  # episodes that run, wait for a slot, or wait for their group's judges

    def start(self, task: Task, group_id: str, size: int, evaluating: bool = False) -> Awaitable[Rollout]:
        """Play a task's episodes and finish its group."""
        self.unfinished += size  # at once, so that the caller's next reckoning counts them

        async def run() -> Rollout:
            return await self.finish(await self._play_group(task, group_id, size, evaluating))

        return run()

    async def play(self, task: Task, group_id: str, size: int, evaluating: bool) -> Played:
        self.unfinished += size
        return await self._play_group(task, group_id, size, evaluating)

    async def finish(self, played: Played, left_out: Collection[RewardRunner] = ()) -> Rollout:
        """Run the batch rewards, except those `left_out`, and make the group."""
        task, group_id, episodes = played.task, played.group_id, played.episodes
        if judged := [episode for episode in episodes if episode.needs_scoring]:
            self.unfinished += len(judged)
            try:
                await self.rewards.score(task, judged, batch=True, left_out=left_out)
            finally:
                self.unfinished -= len(judged)
        _fit_in_the_buffer(group_id, episodes)
        records = [record for episode in episodes for record in episode.final_records(self._explorer.truncated_reward)]
        failures = [failure for e in episodes if (failure := e.failure(group_id, task.id, self._explorer.retries + 1))]
        if failures:
            stage, error = failures[0].stage, failures[0].error
            log.warning(
                "%s: the %s failed in %d of %d episodes: %s", group_id, stage, len(failures), len(episodes), error
            )
        group = Group(id=group_id, experiences=records) if records else None
        return Rollout(group, failures, any(episode.finished for episode in episodes))

    async def _play_group(self, task: Task, group_id: str, size: int, evaluating: bool) -> Played:
        settings = SamplingConfig.of(self._config, evaluating)
        attempts = (self._play_and_judge(task, f"{group_id}/{member}", settings) for member in range(size))
        return Played(task, group_id, [episode for own in await asyncio.gather(*attempts) for episode in own])

    async def _play_and_judge(self, task: Task, attempt_id: str, settings: SamplingConfig) -> list[Episode]:
        """A chat makes one episode, and a game one for each seat."""
        episodes: list[Episode] = []
        try:
            async with self._slots:
                play = functools.partial(self._play, task, attempt_id, settings, episodes)
                if error := await with_retries(play, self._explorer.retries):
                    for episode in episodes:
                        episode.error = "workflow", error
                if self.rewards.overrule_workflow(task):
                    for episode in episodes:
                        episode.scores.clear()
                await self.rewards.score(task, [each for each in episodes if each.needs_scoring], batch=False)
        finally:
            self.unfinished -= 1
        return episodes

    async def _play(self, task: Task, attempt_id: str, settings: SamplingConfig, episodes: list[Episode]) -> None:
        """Fills `episodes`, also when the workflow fails."""
        session_class: Any = Chat if isinstance(self._engine, LanguageEngine) else Table
        session, result, error = session_class(self._engine, settings, task.id, attempt_id), None, None
        workflow, episodes[:] = self._playbook.workflow(task), [Episode(attempt_id)]
        try:
            result = await concurrency.with_timeout(self._explorer.timeout, session._watch(workflow(task, session)))
        except* Truncated:
            pass
        except* Exception as group:
            error = group.exceptions[0] if len(group.exceptions) == 1 else group
        finally:
            await session._close()
        if session._engine_error:
            raise session._engine_error
        recorded = session._episodes()
        episodes[:] = recorded or episodes
        # After a cut-off, an exception is that of a workflow which swallowed it and then stumbled.
        if error and not any(record.truncate_status for episode in recorded for record in episode.records):
            raise error
        session._conclude(recorded, result)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, count), hard), hard))


def _fit_in_the_buffer(group_id: str, episodes: list[Episode]) -> None:
    """A group that is too large to store fails, and keeps its text. Else it would end the run, and again on resume."""
    try:
        check_size(group_id, [record for episode in episodes for record in episode.records])
    except StorageError as error:
        for episode in episodes:
            episode.error = "workflow", error
            emptied: dict[str, Any] = {**dict.fromkeys(TOKEN_ARRAYS, ()), "inputs": {}}
            episode.records = [record.replace(**emptied, prompt=abridge(record.prompt)) for record in episode.records]
