"""Evaluate one version of the policy on the held-out tasks, together with the run's other explorers.

Each explorer claims tasks, and stores their records and results as they finish. Whichever sees the last result
computes the metrics, from all the results in dataset order. The records have `split = 'eval'`. They do not count toward
the buffer's capacity and are never trained on.
"""

import asyncio
import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

import sqlalchemy as sa

from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import evaluations, rollout_scheduler, setting_changes, task_history
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.errors import RollbookError
from rollbook.experience import Task
from rollbook.explorer.evaluation_metrics import SetResults, TaskResult, all_metrics, describe_metrics
from rollbook.explorer.rewards.runner import RewardRunner, is_relative
from rollbook.explorer.rollout import PendingGroup, RolloutRunner
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

PROBE_TASKS = 8  # A set's first tasks make one claim, whose episodes show whether its batch rewards rank.
RECLAIM_SECONDS = 1.0  # between checks for the tasks of an explorer that has died


@dataclass(frozen=True)
class _Claim:
    """The tasks that one explorer runs and stores together. Its key is the id of the first."""

    key: str
    dataset: TaskDataset
    tasks: list[Task]


@dataclass(frozen=True)
class _ClaimResult:
    tasks: list[TaskResult]
    succeeded: bool  # At least one episode neither failed nor was truncated.
    ranking_rewards: list[str] | None  # the rewards that were left out, or None if no episode needed a reward

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"tasks": [TaskResult(**task) for task in fields["tasks"]]})


@dataclass(frozen=True)
class _Finished:
    key: str
    result: str
    inserts: list[GroupInsert]
    failures: list[EpisodeFailure]


async def evaluate(
    config: Config,
    worker: Worker,
    runner: RolloutRunner,
    datasets: Sequence[TaskDataset],
    version: int,
    earlier_lowest: Mapping[str, float] | None = None,
    beside_training: Callable[[], bool] = lambda: False,
) -> None:
    """Run held-out tasks until the evaluation of `version` has ended. `runner` must give their episodes that version.

    `earlier_lowest` holds the lowest rewards of earlier evaluations, if those are not in the worker's own buffer.
    While `beside_training` returns True, half of `explorer.concurrency` is left to training.
    """
    evaluation = _Evaluation(config, worker, runner, datasets, version)
    try:
        if await evaluation.run_tasks(beside_training):
            await evaluation.store_metrics(earlier_lowest)
    finally:
        evaluation.cancel()


class _Evaluation:
    """One explorer's part in the evaluation of one version."""

    def __init__(
        self, config: Config, worker: Worker, runner: RolloutRunner, datasets: Sequence[TaskDataset], version: int
    ) -> None:
        self._config, self._worker, self._runner = config, worker, runner
        self._datasets, self._version = datasets, version
        self._claims = {claim.key: claim for dataset in datasets for claim in self._split(dataset)}
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._awaited_results: dict[str, asyncio.Task[_ClaimResult]] = {}
        self._waiting_jobs = 0  # They have generated their episodes, and wait to learn which rewards rank.
        # If every task fails, only the failures are stored, so that the run can start again once the cause is fixed.
        self._held_back: list[_Finished] = []

    async def run_tasks(self, beside_training: Callable[[], bool]) -> bool:
        """Claim and run tasks until all are stored. Return False if another explorer has ended the evaluation."""
        worker, version = self._worker, self._version
        rows = [task_history.TaskRow.of(task, "eval") for claim in self._claims.values() for task in claim.tasks]
        log.info("evaluating version %d on %d tasks", version, len(rows))
        await worker.write(evaluations.begin, version, list(self._claims), rows)
        poller, next_claim_time = Poller(), 0.0
        while True:
            for key in [key for key, job in self._jobs.items() if job.done()]:
                self._jobs.pop(key).result()
                poller, next_claim_time = Poller(), 0.0
            start_time = time.monotonic()
            progress = await asyncio.to_thread(worker.storage.read, evaluations.progress, version)
            min_delay = 20 * (time.monotonic() - start_time)  # All explorers poll, so a slow database is asked less.
            if progress is None or progress.done == progress.total:
                return progress is not None
            finished_tasks = len(rows) * progress.with_result // progress.total
            worker.status = f"evaluating version {version}: {finished_tasks}/{len(rows)} tasks"
            if self._held_back and progress.with_result == progress.total:
                await self._store_held_back()
                continue
            if start_time >= next_claim_time:
                await self._claim_more(beside_training())
                next_claim_time = time.monotonic() + RECLAIM_SECONDS
            delay = poller.next_delay(f"the evaluation of version {version}, whose episodes explorer.timeout limits")
            if self._jobs:
                await asyncio.wait(self._jobs.values(), timeout=RECLAIM_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(min(max(delay, min_delay), RECLAIM_SECONDS))

    async def store_metrics(self, earlier_lowest: Mapping[str, float] | None) -> None:
        worker, version = self._worker, self._version
        results = await self._read_results()
        if not results:  # Another explorer has just ended the evaluation.
            return
        sets, ranking_rewards = [], set()
        for dataset in self._datasets:
            of_set = [results[key] for key, claim in self._claims.items() if claim.dataset is dataset]
            sets.append(SetResults([task for result in of_set for task in result.tasks]))
            names = {name for result in of_set for name in result.ranking_rewards or ()}
            ranking_rewards |= {reward for reward in self._runner.rewards.for_task(dataset[0]) if reward.name in names}
        if not earlier_lowest:
            earlier_lowest = await asyncio.to_thread(worker.storage.read, lowest_rewards_before, version)
        metrics = all_metrics(self._config, self._datasets, sets, earlier_lowest)
        if ranking_rewards:
            metrics["eval/relative_rewards"] = float(len(ranking_rewards))
        if await worker.write(evaluations.end, version, metrics):
            log.info("version %d: held-out reward %s", version, describe_metrics(metrics))

    def cancel(self) -> None:
        for job in (*self._jobs.values(), *self._awaited_results.values()):
            if not job.cancel() and not job.cancelled():
                job.exception()  # This silences asyncio. Jobs often fail like the first one, which has been reported.

    def _split(self, dataset: TaskDataset) -> list[_Claim]:
        tasks = list(dataset)
        first_size = PROBE_TASKS if self._rewards_that_may_rank(dataset) else 1
        parts = [tasks[:first_size], *([task] for task in tasks[first_size:])]
        return [_Claim(part[0].id, dataset, part) for part in parts]

    def _rewards_that_may_rank(self, dataset: TaskDataset) -> list[RewardRunner]:
        # A batch reward that is configured for evaluation, such as maj@k, may well be meant to compare the samples.
        settings = self._config.evaluation
        if settings.samples > 1 and (dataset.settings.reward is not None or settings.reward is not None):
            return []
        return [reward for reward in self._runner.rewards.for_task(dataset[0]) if reward.batch]

    async def _claim_more(self, beside_training: bool) -> None:
        tasks_at_once = self._config.explorer.concurrency / self._config.evaluation.samples
        # Without training, more tasks queue for the slots that a task's quicker episodes leave.
        max_running = max(1, int(tasks_at_once / 2)) if beside_training else 2 * math.ceil(tasks_at_once)
        running = len(self._jobs) - self._waiting_jobs
        arguments = self._worker.id, self._version, len(self._claims), running, max_running
        for key in await self._worker.write(evaluations.claim, *arguments, durable=False):
            if key not in self._jobs:
                self._jobs[key] = asyncio.create_task(self._run_claim(self._claims[key]))

    async def _run_claim(self, claim: _Claim) -> None:
        runner, samples, version = self._runner, self._config.evaluation.samples, self._version
        groups = await asyncio.gather(
            *(runner.run_for_evaluation(task, f"{task.id}@{version}", samples) for task in claim.tasks)
        )
        ranking = await self._ranking_rewards(claim, groups)
        rollouts = await asyncio.gather(*(runner.finish(group, ranking or ()) for group in groups))
        result = _ClaimResult(
            tasks=[TaskResult.of(rollout.group, rollout.failures) for rollout in rollouts],
            succeeded=any(rollout.succeeded for rollout in rollouts),
            ranking_rewards=None if ranking is None else [reward.name for reward in ranking],
        )
        inserts = [
            GroupInsert(rollout.group, evaluation=True, source=claim.dataset.settings.name, explorer=self._worker.name)
            for rollout in rollouts
            if rollout.group
        ]
        failures = [failure for rollout in rollouts for failure in rollout.failures]
        finished = _Finished(claim.key, json.dumps(asdict(result)), inserts, failures)
        if failures and not result.succeeded:
            self._held_back.append(finished)
            await self._worker.write(evaluations.report_failure, self._worker.id, version, claim.key, finished.result)
        else:
            await self._store(finished)

    async def _store(self, finished: _Finished) -> None:
        await self._worker.write(
            evaluations.store_result, self._version, finished.key, finished.result, finished.inserts, finished.failures
        )

    async def _store_held_back(self) -> None:
        """Store the claims that failed, now that every claim has a result. Raise instead if none succeeded."""
        results = await self._read_results()
        if results and not any(result.succeeded for result in results.values()):
            failures = [failure for finished in self._held_back for failure in finished.failures]
            await self._worker.write(rollout_scheduler.put_failures, failures)
            raise RollbookError(
                f"No held-out task could be scored. The {failures[0].stage} failed: {failures[0].error}. "
                "The `failures` view has the tracebacks."
            )
        while self._held_back:
            await self._store(self._held_back.pop())

    async def _ranking_rewards(self, claim: _Claim, groups: Sequence[PendingGroup]) -> list[RewardRunner] | None:
        """Return the rewards that rank responses within a group, or None if the claim has no episode to score.

        The set's first claim that has such an episode tests the rewards, and its verdict holds for all later claims.
        """
        finished = [(group.task, episode) for group in groups for episode in group.episodes if episode.needs_scoring]
        if not finished:
            return None
        if not (rewards := self._rewards_that_may_rank(claim.dataset)):
            return []
        if (names := await self._earlier_verdict(claim)) is not None:
            return [reward for reward in rewards if reward.name in names]
        for reward in rewards:
            if not reward.relative and await is_relative(reward, finished):
                reward.relative = True
                log.warning(
                    "The reward %s ranks the responses within a group, so its mean says nothing about the model. "
                    "Evaluation leaves it out. evaluation.reward can name another reward for held-out tasks.",
                    reward.name,
                )
        return [reward for reward in rewards if reward.relative]

    async def _earlier_verdict(self, claim: _Claim) -> list[str] | None:
        self._waiting_jobs += 1
        try:
            for earlier in self._claims.values():
                if earlier is claim:
                    break
                if earlier.dataset is not claim.dataset:
                    continue
                if earlier.key not in self._awaited_results:
                    self._awaited_results[earlier.key] = asyncio.create_task(self._wait_for_result(earlier.key))
                if (names := (await self._awaited_results[earlier.key]).ranking_rewards) is not None:
                    return names
            return None
        finally:
            self._waiting_jobs -= 1

    async def _wait_for_result(self, key: str) -> _ClaimResult:
        poller = Poller()
        while not (results := await self._read_results(key)):
            await asyncio.sleep(poller.next_delay(f"the result of the held-out task {key}"))
        return results[key]

    async def _read_results(self, key: str | None = None) -> dict[str, _ClaimResult]:
        stored = await asyncio.to_thread(self._worker.storage.read, evaluations.results, self._version, key)
        return {claim_key: _ClaimResult.parse(text) for claim_key, text in stored.items()}


def lowest_rewards_before(db: Database, version: int) -> dict[str, float]:
    """Return the minimum of each `lowest_reward` metric over the evaluations of earlier weight versions."""
    name, step, value = measurements.c.name, measurements.c.step, measurements.c.value
    is_comparable = step.between(setting_changes.comparable_since(db), version - 1)
    query = sa.select(name, sa.func.min(value)).where(name.like("eval%/lowest_reward"), is_comparable).group_by(name)
    return {row[0]: row[1] for row in db.execute(query)}
