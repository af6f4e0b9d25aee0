"""From a task to its group: run the workflow's episodes, and judge those that finish."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from rollbook import calling, plugins
from rollbook.buffer.control.reserving import Failure
from rollbook.config import Config
from rollbook.experience import Group
from rollbook.explorer.engines import Engine
from rollbook.explorer.episode import Episode, retried
from rollbook.explorer.judging import Judge
from rollbook.explorer.session import CutOff, Session, Settings
from rollbook.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    group: Group | None  # None if no episode got as far as a model call
    failures: list[Failure]
    succeeded: bool  # some episode neither failed nor was cut off


class Rollouts:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._explorer, self._engine = config, config.explorer, engine
        self._workflow = functools.cache(self._build_workflow)
        self._workflow(None)
        self._judges = [Judge(spec, options, config.explorer) for spec, options in config.explorer.judges()]
        self._slots = asyncio.Semaphore(config.explorer.concurrency)
        self.unfinished = 0  # episodes that run, wait for a slot, or wait for their group's judges

    def start(
        self, task: Task, group_id: str, size: int, temperature: float, evaluating: bool = False
    ) -> Awaitable[Rollout]:
        model, explorer = self._config.model, self._explorer
        limits = (model.max_prompt_tokens, model.max_response_tokens, explorer.drop_old_turns)
        settings = Settings(
            self._config.seed, *limits, temperature, explorer.top_p, explorer.top_k, explorer.stop, evaluating
        )
        self.unfinished += size  # at once, so that the caller's next reckoning counts them
        return self._run(task, group_id, size, settings)

    async def _run(self, task: Task, group_id: str, size: int, settings: Settings) -> Rollout:
        attempts = (self._play_and_judge(task, f"{group_id}/{member}", settings) for member in range(size))
        episodes = [episode for own in await asyncio.gather(*attempts) for episode in own]
        if judged := [episode for episode in episodes if episode.wants_judging]:
            self.unfinished += len(judged)
            try:
                await asyncio.gather(*(judge.score(task, judged) for judge in self._judges if judge.batch))
            finally:
                self.unfinished -= len(judged)
        records = [record for episode in episodes for record in episode.final_records(self._explorer.truncated_reward)]
        failures = [failure for e in episodes if (failure := e.failure(group_id, task.id, self._explorer.retries + 1))]
        if failures:
            stage, error = failures[0].stage, failures[0].error
            log.warning(
                "%s: the %s failed in %d of %d episodes: %s", group_id, stage, len(failures), len(episodes), error
            )
        group = Group(id=group_id, experiences=records) if records else None
        return Rollout(group, failures, any(episode.finished for episode in episodes))

    async def _play_and_judge(self, task: Task, attempt_id: str, settings: Settings) -> list[Episode]:
        """A chat makes one episode, and a game one for each seat."""
        episodes: list[Episode] = []
        try:
            async with self._slots:
                if error := await retried(
                    lambda: self._play(task, attempt_id, settings, episodes), self._explorer.retries
                ):
                    for episode in episodes:
                        episode.error = "workflow", error
                if judged := [episode for episode in episodes if episode.wants_judging]:
                    await asyncio.gather(*(j.score(task, [e]) for j in self._judges if not j.batch for e in judged))
        finally:
            self.unfinished -= 1
        return episodes

    async def _play(self, task: Task, attempt_id: str, settings: Settings, episodes: list[Episode]) -> None:
        """Fills `episodes`, also when the workflow fails."""
        session, result, error = self._engine.session(self._engine, settings, task.id, attempt_id), None, None
        episodes[:] = [Episode(attempt_id)]
        try:
            result = await calling.within(self._explorer.timeout, self._workflow(task.workflow)(task, session))
        except* CutOff:
            pass
        except* Exception as group:
            error = group.exceptions[0] if len(group.exceptions) == 1 else group
        finally:
            await session._close()
        recorded = session._episodes()
        episodes[:] = recorded or episodes
        # After a cut-off, an exception is that of a workflow which swallowed it and then stumbled.
        if error and not any(record.truncate_status for episode in recorded for record in episode.records):
            raise error
        session._conclude(recorded, result)

    def _build_workflow(self, name: str | None) -> Callable[[Task, Session], Awaitable[Any]]:
        """The config's workflow, or the one that a row names. A user's own is kept off the explorer's loop."""
        configured = self._explorer.workflow
        spec = configured if name in (None, plugins.split("workflow", configured)[0]) else name or ""
        workflow = plugins.build("workflow", spec)
        if ":" not in plugins.split("workflow", spec)[0]:
            return workflow

        async def run(task: Task, chat: Session) -> Any:
            if not inspect.isawaitable(playing := workflow(task, chat)):
                raise TypeError("a workflow must be an `async def` function")
            return await playing

        place = calling.on_shared_loop if self._explorer.shared_loop else calling.on_own_loop
        return lambda task, chat: place(run(task, chat))
