"""Evaluate the policy on held-out tasks, and compute the `eval/` metrics.

The records are stored with `split = 'eval'`. They do not count toward the buffer's capacity and are never trained on.

Every episode counts in the mean. A mean over only those that got a reward would rise as the model runs out of tokens,
crashes the workflow or confounds the reward on the tasks that it cannot solve.
"""

import asyncio
import dataclasses
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import sqlalchemy as sa

from rollbook.buffer.metrics import metric_means, metric_sums
from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import rollout_scheduler, task_history
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group, episode_positions, episode_reward
from rollbook.explorer.rewards.runner import RewardRunner, is_relative
from rollbook.explorer.rollout import PendingGroup, RolloutRunner
from rollbook.utils.rounding import at_least

log = logging.getLogger(__name__)

Ending = Literal["scored", "truncated", "failed", "declined"]  # A reward declines an episode by returning None.


class EpisodeOutcome(NamedTuple):
    ending: Ending
    reward: float  # An episode without a reward has its set's lowest reward here.


@dataclasses.dataclass
class SetResults:
    """The episodes of one held-out set. An episode without a reward counts as `lowest_reward`."""

    groups: Sequence[Group]
    failures: Sequence[EpisodeFailure] = ()
    lowest_reward: float = 0.0
    succeeded: bool = True  # At least one episode neither failed nor was truncated.
    excluded_rewards: Sequence[RewardRunner] = ()  # the rewards that were not run because they rank within a group

    def episodes(self) -> list[tuple[str, list[Experience]]]:
        """Return each episode's group id and records."""
        return [
            (group.id, [group.experiences[position] for position in positions])
            for group in self.groups
            for positions in episode_positions(group.experiences)
        ]

    def finished_rewards(self) -> list[float]:
        rewards = (episode_reward(records) for _, records in self.episodes() if records[-1].finish_reason == "stop")
        return [reward for reward in rewards if reward is not None]

    def outcomes(self) -> list[list[EpisodeOutcome]]:
        """Return the outcomes of the episodes, grouped by task."""
        failed_ids = {failure.episode_id for failure in self.failures}
        by_task = defaultdict(list)
        for failure in self.failures:  # An episode that fails before its first response has no records.
            by_task[failure.group_id].append(EpisodeOutcome("failed", self.lowest_reward))
        for group_id, records in self.episodes():
            if records[-1].episode_id not in failed_ids:
                reward = episode_reward(records)
                counted_reward = self.lowest_reward if reward is None else reward
                by_task[group_id].append(EpisodeOutcome(_ending(records), counted_reward))
        return list(by_task.values())


async def evaluate(
    config: Config,
    worker: Worker,
    runner: RolloutRunner,
    datasets: Sequence[TaskDataset],
    version: int,
    earlier_lowest: Mapping[str, float] | None = None,
) -> None:
    """Run every held-out task, and store the records and metrics at once. The weights must not change meanwhile.

    `earlier_lowest` holds the lowest rewards of earlier evaluations, if those are not in the worker's own buffer.
    """
    worker.status = f"evaluating version {version} on {sum(map(len, datasets))} tasks"
    log.info(worker.status)
    task_rows = [task_history.TaskRow.of(task, "eval") for dataset in datasets for task in dataset]
    await worker.write(task_history.put_tasks, task_rows)
    results = await asyncio.gather(*(_run_set(config, runner, dataset, version) for dataset in datasets))
    failures = [failure for result in results for failure in result.failures]
    if failures and not any(result.succeeded for result in results):
        await worker.write(rollout_scheduler.put_failures, failures)
        raise RollbookError(
            f"No held-out task could be scored. The {failures[0].stage} failed: {failures[0].error}. "
            "The `failures` view has the tracebacks."
        )
    if not earlier_lowest:
        earlier_lowest = await asyncio.to_thread(worker.storage.read, lowest_rewards_before, version)
    metrics = _all_metrics(config, datasets, results, earlier_lowest)
    if excluded_rewards := {reward for result in results for reward in result.excluded_rewards}:
        metrics["eval/relative_rewards"] = float(len(excluded_rewards))
    inserts = [
        GroupInsert(group, evaluation=True, source=dataset.settings.name, explorer=worker.name)
        for dataset, result in zip(datasets, results, strict=True)
        for group in result.groups
    ]
    await worker.write(rollout_scheduler.store_evaluation, version, inserts, failures, metrics)
    log.info("version %d: held-out reward %s", version, describe_metrics(metrics))


async def _run_set(config: Config, runner: RolloutRunner, dataset: TaskDataset, version: int) -> SetResults:
    samples = config.evaluation.samples
    groups = await asyncio.gather(
        *(runner.run_for_evaluation(task, f"{task.id}@{version}", samples) for task in dataset)
    )
    # A batch reward that is configured for evaluation, such as maj@k, may well be meant to compare a task's samples.
    is_deliberate = samples > 1 and (dataset.settings.reward is not None or config.evaluation.reward is not None)
    excluded = [] if is_deliberate else await _relative_rewards(runner.rewards.for_task(groups[0].task), groups)
    rollouts = await asyncio.gather(*(runner.finish(group, excluded) for group in groups))
    return SetResults(
        groups=[rollout.group for rollout in rollouts if rollout.group],
        failures=[failure for rollout in rollouts for failure in rollout.failures],
        succeeded=any(rollout.succeeded for rollout in rollouts),
        excluded_rewards=excluded,
    )


async def _relative_rewards(rewards: Sequence[RewardRunner], groups: Sequence[PendingGroup]) -> list[RewardRunner]:
    """Return the rewards that rank responses within a group. Each is warned about when it is first detected."""
    finished = [(group.task, episode) for group in groups for episode in group.episodes if episode.needs_scoring]
    for reward in rewards:
        if reward.batch and not reward.relative and await is_relative(reward, finished):
            reward.relative = True
            log.warning(
                "The reward %s ranks the responses within a group, so its mean says nothing about the model. "
                "Evaluation leaves it out. evaluation.reward can name another reward for held-out tasks.",
                reward.name,
            )
    return [reward for reward in rewards if reward.relative]


def _all_metrics(
    config: Config, datasets: Sequence[TaskDataset], results: Sequence[SetResults], earlier_lowest: Mapping[str, float]
) -> dict[str, float]:
    """Set each set's lowest reward, and return the metrics of all sets together and of each named set.

    The lowest reward is at most 0. It carries over from earlier evaluations, and between sets that are scored alike.
    Otherwise a model that is truncated wherever it used to get -1 would be counted 0 there.
    """
    prefixes = [f"eval/{dataset.settings.name}" if config.evaluation.sets else "eval" for dataset in datasets]
    scorings = [config.evaluator().for_set(dataset.settings) for dataset in datasets]
    lowest_by_set = [
        min(0.0, *result.finished_rewards(), earlier_lowest.get(f"{prefix}/lowest_reward", 0.0))
        for prefix, result in zip(prefixes, results, strict=True)
    ]
    for result, scoring in zip(results, scorings, strict=True):
        result.lowest_reward = min(low for low, other in zip(lowest_by_set, scorings, strict=True) if other == scoring)
    metrics = pooled_metrics(results, "eval", config.evaluation.pass_reward)
    if config.evaluation.sets:
        for prefix, result in zip(prefixes, results, strict=True):
            metrics |= pooled_metrics([result], prefix, config.evaluation.pass_reward)
    return metrics


def lowest_rewards_before(db: Database, version: int) -> dict[str, float]:
    """Return the minimum of each `lowest_reward` metric over the evaluations of earlier weight versions."""
    name, step, value = measurements.c.name, measurements.c.step, measurements.c.value
    query = sa.select(name, sa.func.min(value)).where(name.like("eval%/lowest_reward"), step < version).group_by(name)
    return {row[0]: row[1] for row in db.execute(query)}


def pooled_metrics(results: Sequence[SetResults], prefix: str, pass_reward: float) -> dict[str, float]:
    """Return the metrics over all the episodes of these sets."""
    sums = metric_sums([records for result in results for _, records in result.episodes()])
    metrics = metric_means(sums, prefix)
    metrics.pop(f"{prefix}/reward", None)
    tasks_by_set = [result.outcomes() for result in results]
    tasks = [task for set_tasks in tasks_by_set for task in set_tasks]
    endings = _count_endings(tasks)
    values: dict[str, float] = {"episodes": endings.total(), "judged": sums["judged"]}
    values["lowest_reward"] = min(result.lowest_reward for result in results)
    values |= {ending: endings[ending] / endings.total() for ending in ("truncated", "failed", "declined")}
    if rewards := [outcome.reward for task in tasks for outcome in task if outcome.ending == "scored"]:
        values["reward_finished"] = math.fsum(rewards) / len(rewards)
    if all(map(_has_meaningful_mean, tasks_by_set)):
        values |= _mean_reward(tasks) | _pass_at_k(tasks, pass_reward)
    return metrics | {f"{prefix}/{name}": float(value) for name, value in values.items()}


def describe_metrics(metrics: Mapping[str, float], prefix: str = "eval") -> str:
    """Format an evaluation's reward, with its standard error and episode counts, for the log and a run's summary."""
    values = {name.removeprefix(f"{prefix}/"): value for name, value in metrics.items()}
    details = [f"standard error {values['reward_se']:.3f}"] if "reward_se" in values else []
    if "episodes" not in values:  # Release 0.1.0 stored this evaluation.
        details.append(f"over only the {values['judged']:.0f} episodes that got a reward")
    else:
        details.append(f"{values['episodes']:.0f} episodes")
    labels = {"truncated": "truncated", "failed": "failed", "declined": "without a reward"}
    shares = [f"{values[ending]:.0%} {label}" for ending, label in labels.items() if values.get(ending)]
    if shares and "reward_finished" in values:
        shares.append(f"{values['reward_finished']:.3f} over the rest")
    reward = f"{values['reward']:.3f}" if "reward" in values else "not measured"
    text = f"{reward} ({', '.join(details + shares)})"
    if values.get("relative_rewards"):
        text += ". It leaves out rewards that rank within a group; evaluation.reward can name another"
    return text


def _ending(records: Sequence[Experience]) -> Ending:
    if records[-1].truncate_status:
        return "truncated"
    if records[-1].finish_reason != "stop":
        return "failed"
    return "declined" if episode_reward(records) is None else "scored"


def _count_endings(tasks: Sequence[Sequence[EpisodeOutcome]]) -> Counter[str]:
    return Counter(outcome.ending for task in tasks for outcome in task)


def _has_meaningful_mean(tasks: Sequence[Sequence[EpisodeOutcome]]) -> bool:
    """Return False if most episodes failed or were declined, or if some were and none got a score."""
    endings = _count_endings(tasks)
    unknown = endings["failed"] + endings["declined"]
    return not unknown or (endings["scored"] > 0 and 2 * unknown <= endings.total())


def _mean_reward(tasks: Sequence[Sequence[EpisodeOutcome]]) -> dict[str, float]:
    sums = np.array([math.fsum(outcome.reward for outcome in task) for task in tasks])
    sizes = np.array([len(task) for task in tasks])
    mean = math.fsum(sums) / sizes.sum()
    if len(tasks) == 1:
        return {"reward": mean}
    residuals = sums - sizes * mean  # A task's samples are not independent, so the standard error is over tasks.
    return {"reward": mean, "reward_se": residuals.std(ddof=1) * math.sqrt(len(tasks)) / sizes.sum()}


def _pass_at_k(tasks: Sequence[Sequence[EpisodeOutcome]], pass_reward: float) -> dict[str, float]:
    """Return the unbiased estimate of pass@k for the number of samples, and for each power of two below it."""
    counts = [
        (len(task), sum(outcome.ending == "scored" and at_least(outcome.reward, pass_reward) for outcome in task))
        for task in tasks
    ]
    samples = min(size for size, _ in counts)
    return {
        f"pass@{k}": float(np.mean([1 - math.comb(size - passes, k) / math.comb(size, k) for size, passes in counts]))
        for k in {2**power for power in range(samples.bit_length())} | {samples}
    }
