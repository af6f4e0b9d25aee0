"""Turn a task into a group: run the workflow once for each member, and score the episodes that finish."""

import asyncio
import inspect
import logging
import resource
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from rollbook import plugins
from rollbook.buffer.write import check_size
from rollbook.config import Config
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.engines.base import Engine, LanguageEngine
from rollbook.errors import StorageError
from rollbook.experience import TOKEN_ARRAYS, DatasetTask, Group, Task, source_of
from rollbook.explorer.chat import Chat
from rollbook.explorer.episode import Episode
from rollbook.explorer.game_session import Table
from rollbook.explorer.rewards.runner import RewardManager, RewardRunner
from rollbook.explorer.session import EpisodeSession, SamplingConfig, Workflow, run_workflow
from rollbook.explorer.thinking_monitor import ThinkingMonitor
from rollbook.explorer.turns import EpisodeEngine, Turns
from rollbook.explorer.workflows.tool_agent import ToolAgent, check_tool_template
from rollbook.policy.tokenizer import abridge
from rollbook.utils import concurrency

if TYPE_CHECKING:
    from rollbook.engines.game import GameEngine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    group: Group | None  # It is None if no episode got as far as calling the model.
    failures: list[EpisodeFailure]
    succeeded: bool  # At least one episode neither failed nor was truncated.


@dataclass(frozen=True)
class PendingGroup:
    """A task's episodes before the batch rewards, which score a whole group at once, have run."""

    task: Task
    group_id: str
    episodes: list[Episode]


class RolloutRunner:
    """Runs and scores episodes, at most `explorer.concurrency` at a time. `before_rollout` can wake the engine."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        before_rollout: Callable[[], Awaitable[None]] | None = None,
        turns: Turns | None = None,
    ) -> None:
        self._turns = turns or Turns()
        self._config, self._engine, self._before_rollout = config, engine, before_rollout
        self.rewards = RewardManager(config)
        self.unfinished = 0  # episodes that are running, or waiting for a slot or for their group's batch rewards
        self._thinking_monitor = ThinkingMonitor(config.model.max_response_tokens)
        self._slots = asyncio.Semaphore(config.explorer.concurrency)
        self._workflows: dict[tuple[str | None, str], Workflow] = {}
        self._workflow_for(Task())  # The configured workflows are built now, so that a broken one fails early.
        for dataset in (*config.tasks.sources, *config.evaluation.sets):
            self._workflow_for(DatasetTask(source=dataset.name))
        # An episode's event loop opens three files, a launched agent four, and each call to the endpoint one.
        _allow_open_files(8 * config.explorer.concurrency + 2048)

    def start(self, task: Task, group_id: str, size: int, evaluating: bool = False) -> Awaitable[Rollout]:
        """Return an awaitable for the task's rollout. Its episodes count as `unfinished` even before it is awaited."""
        self.unfinished += size

        async def run() -> Rollout:
            return await self.finish(await self._run_members(task, group_id, size, evaluating))

        return run()

    async def run_for_evaluation(self, task: Task, group_id: str, size: int) -> PendingGroup:
        """Run a held-out task's episodes. The caller then chooses the batch rewards, and calls `finish`."""
        self.unfinished += size
        return await self._run_members(task, group_id, size, evaluating=True)

    async def finish(self, pending: PendingGroup, excluded: Collection[RewardRunner] = ()) -> Rollout:
        """Run the batch rewards, except the `excluded` ones, and build the group."""
        task, group_id, episodes = pending.task, pending.group_id, pending.episodes
        explorer = self._config.explorer
        unscored = [episode for episode in episodes if episode.needs_scoring]
        self.unfinished += len(unscored)
        try:
            await self.rewards.score(task, unscored, batch=True, excluded=excluded)
        finally:
            self.unfinished -= len(unscored)
        _fail_if_too_large(group_id, episodes)
        records = [record for episode in episodes for record in episode.final_records(explorer.truncated_reward)]
        failed = [episode for episode in episodes if episode.error is not None]
        failures = [episode.failure(group_id, task.id, explorer.retries + 1) for episode in failed]
        if failures:
            stage, error = failures[0].stage, failures[0].error
            log.warning(
                "%s: the %s failed in %d of %d episodes: %s", group_id, stage, len(failures), len(episodes), error
            )
        group = Group(id=group_id, experiences=records) if records else None
        return Rollout(group, failures, succeeded=any(episode.finished for episode in episodes))

    async def _run_members(self, task: Task, group_id: str, size: int, evaluating: bool) -> PendingGroup:
        if self._before_rollout:
            await self._before_rollout()
        sampling = SamplingConfig.of(self._config, evaluating)
        members = await asyncio.gather(*(self._run_member(task, group_id, member, sampling) for member in range(size)))
        return PendingGroup(task, group_id, [episode for episodes in members for episode in episodes])

    async def _run_member(self, task: Task, group_id: str, member: int, sampling: SamplingConfig) -> list[Episode]:
        """Run the workflow and then the per-response rewards. A chat gives one episode, and a game one per seat."""
        explorer = self._config.explorer
        episodes: list[Episode] = []

        async def attempt() -> None:
            nonlocal episodes  # The last attempt's episodes are stored even if it failed.
            engine = EpisodeEngine(self._engine, self._turns, sampling.evaluating)
            session = self._new_session(engine, sampling, task.id, group_id, member)
            episodes = await run_workflow(
                self._workflow_for(task), task, session, explorer.timeout, engine.seconds_waited
            )
            if episodes[0].error is not None:
                raise episodes[0].error

        try:
            async with self._slots:
                await concurrency.with_retries(attempt, explorer.retries)
                if self.rewards.overrides_workflow(task):
                    for episode in episodes:
                        episode.scores.clear()
                await self.rewards.score(task, [episode for episode in episodes if episode.needs_scoring], batch=False)
        finally:
            self.unfinished -= 1
        self._thinking_monitor.observe(episodes)
        return episodes

    def _new_session(
        self, engine: EpisodeEngine, sampling: SamplingConfig, task_id: str, group_id: str, member: int
    ) -> EpisodeSession:
        if isinstance(self._engine, LanguageEngine):
            return Chat(engine, sampling, task_id, group_id, member)
        return Table(cast("GameEngine", engine), sampling, task_id, group_id, member)

    def _workflow_for(self, task: Task) -> Workflow:
        dataset_name, spec = resolve_workflow(self._config, task)
        key = dataset_name, repr(spec)
        if key not in self._workflows:
            workflow = _build_workflow(spec, self._config.explorer.shared_loop)
            if isinstance(workflow, ToolAgent) and isinstance(self._engine, LanguageEngine):
                check_tool_template(workflow, self._engine.tokenizer)
            self._workflows[key] = workflow
        return self._workflows[key]


def resolve_workflow(config: Config, task: Task) -> tuple[str | None, plugins.Spec]:
    """Choose a task's workflow: the one that its row names, or else its dataset's, or else `explorer.workflow`.

    Return the dataset's name, or None if it configures no workflow, and the workflow's spec.
    """
    dataset_name, spec = None, config.explorer.workflow
    for dataset in (*config.tasks.sources, *config.evaluation.sets):
        if dataset.name == source_of(task) and dataset.workflow is not None:
            dataset_name, spec = dataset.name, dataset.workflow
    if task.workflow is None or task.workflow == plugins.split("workflow", spec)[0]:
        return dataset_name, spec  # A row that names the configured workflow gets its options too.
    return dataset_name, task.workflow


def _build_workflow(spec: plugins.Spec, shared_loop: bool) -> Workflow:
    """Build a workflow. A custom one runs on another event loop, where a blocking call cannot stall the explorer."""
    workflow: Workflow = plugins.build("workflow", spec)
    if ":" not in plugins.split("workflow", spec)[0]:
        return workflow
    on_other_loop = concurrency.on_shared_loop if shared_loop else concurrency.on_own_loop

    async def call(task: Task, session: EpisodeSession) -> object:
        running = workflow(task, session)
        if not inspect.isawaitable(running):
            raise TypeError("a workflow must be an `async def` function")
        return await running

    return lambda task, session: on_other_loop(call(task, session))


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, count), hard), hard))


def _fail_if_too_large(group_id: str, episodes: list[Episode]) -> None:
    """Fail a group that is too large to store, and keep only its text. It would otherwise end every resumed run."""
    try:
        check_size(group_id, [record for episode in episodes for record in episode.records])
    except StorageError as error:
        no_tokens = dict.fromkeys(TOKEN_ARRAYS, ())
        for episode in episodes:
            episode.error, episode.error_stage = error, "workflow"
            episode.records = [
                record.replace(**no_tokens, inputs={}, prompt=abridge(record.prompt)) for record in episode.records
            ]
