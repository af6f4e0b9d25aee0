"""From a task to its group: run the workflow's episodes, and judge those that finish."""

import asyncio
import functools
import logging
import resource
from collections.abc import Awaitable, Collection
from dataclasses import dataclass
from typing import Any

from rollbook import calling
from rollbook.buffer.control.reserving import Failure
from rollbook.buffer.writing import check_size
from rollbook.config import Config
from rollbook.errors import StorageError
from rollbook.experience import TOKEN_ARRAYS, Group
from rollbook.explorer.engines.base import Engine
from rollbook.explorer.episode import Episode
from rollbook.explorer.judging import Judge, Judges
from rollbook.explorer.playbook import Playbook
from rollbook.explorer.retrying import retried
from rollbook.explorer.session import CutOff, Settings
from rollbook.policy.vocabulary import abridge
from rollbook.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    group: Group | None  # None if no episode got as far as a model call
    failures: list[Failure]
    succeeded: bool  # some episode neither failed nor was cut off


@dataclass(frozen=True)
class Played:
    """A task's episodes before the rewards that take a whole group have run."""

    task: Task
    group_id: str
    episodes: list[Episode]


class Rollouts:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._explorer, self._engine = config, config.explorer, engine
        self.judges, self._playbook = Judges(config), Playbook(config)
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

    async def finish(self, played: Played, left_out: Collection[Judge] = ()) -> Rollout:
        """Run the batch rewards, except those `left_out`, and make the group."""
        task, group_id, episodes = played.task, played.group_id, played.episodes
        if judged := [episode for episode in episodes if episode.wants_judging]:
            self.unfinished += len(judged)
            try:
                await self.judges.score(task, judged, batch=True, left_out=left_out)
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
        settings = Settings.of(self._config, evaluating)
        attempts = (self._play_and_judge(task, f"{group_id}/{member}", settings) for member in range(size))
        return Played(task, group_id, [episode for own in await asyncio.gather(*attempts) for episode in own])

    async def _play_and_judge(self, task: Task, attempt_id: str, settings: Settings) -> list[Episode]:
        """A chat makes one episode, and a game one for each seat."""
        episodes: list[Episode] = []
        try:
            async with self._slots:
                play = functools.partial(self._play, task, attempt_id, settings, episodes)
                if error := await retried(play, self._explorer.retries):
                    for episode in episodes:
                        episode.error = "workflow", error
                if self.judges.overrule_workflow(task):
                    for episode in episodes:
                        episode.scores.clear()
                await self.judges.score(task, [each for each in episodes if each.wants_judging], batch=False)
        finally:
            self.unfinished -= 1
        return episodes

    async def _play(self, task: Task, attempt_id: str, settings: Settings, episodes: list[Episode]) -> None:
        """Fills `episodes`, also when the workflow fails."""
        session, result, error = self._engine.session(self._engine, settings, task.id, attempt_id), None, None
        workflow, episodes[:] = self._playbook.workflow(task), [Episode(attempt_id)]
        try:
            result = await calling.within(self._explorer.timeout, session._watch(workflow(task, session)))
        except* CutOff:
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
