"""Score held-out tasks. Their records are stored with `split = 'eval'`, take no room and never train.

An evaluation's metrics, from the groups of its tasks.

Every episode counts. A mean over only those that got a reward would rise as the model runs out of tokens, crashes the
workflow or confounds the reward on the tasks that it cannot solve.
"""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import sqlalchemy as sa

from rollbook.buffer.metrics import metric_means, metric_sums
from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.config.schema import TaskSet
from rollbook.coordinator import rollout_scheduler
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group, episode_positions, episode_reward
from rollbook.explorer.rewards.runner import RewardRunner, is_relative
from rollbook.explorer.rollout import Played, Rollout, RolloutRunner
from rollbook.utils.rounding import at_least

Ending = Literal["scored", "truncated", "failed", "declined"]


@dataclass(frozen=True)
class EpisodeOutcome:
    """How an episode ended, and the reward that it counts as."""

    ending: Ending
    reward: float


@dataclass(frozen=True)
class SetResults:
    """The episodes of one held-out set."""

    groups: Sequence[Group]
    failures: Sequence[EpisodeFailure] = ()

    def lowest_reward(self) -> float:
        """The lower of 0 and the worst reward of a finished episode."""
        finished = (episode for _, episode in self.episodes() if episode[-1].finish_reason == "stop")
        return min([0.0, *(reward for reward in map(episode_reward, finished) if reward is not None)])

    def episodes(self) -> list[tuple[str, list[Experience]]]:
        """Each episode's records, with its group's id."""
        return [
            (group.id, [group.experiences[position] for position in positions])
            for group in self.groups
            for positions in episode_positions(group.experiences)
        ]

    def outcomes(self, lowest_reward: float) -> list[list[EpisodeOutcome]]:
        """The outcomes of each task's episodes. One without a reward counts as `lowest_reward`."""
        failed = {failure.episode_id for failure in self.failures}
        by_task = defaultdict(list)
        for failure in self.failures:  # An episode that fails before its first response has no records.
            by_task[failure.group_id].append(EpisodeOutcome("failed", lowest_reward))
        for group_id, episode in self.episodes():
            if episode[-1].episode_id not in failed:
                reward = episode_reward(episode)
                by_task[group_id].append(EpisodeOutcome(_ending(episode), lowest_reward if reward is None else reward))
        return list(by_task.values())


def metrics_of(groups: Sequence[Group], prefix: str, pass_reward: float) -> dict[str, float]:
    """The metrics of a single set in which no episode failed."""
    results = SetResults(groups)
    return pooled_metrics([(results, results.lowest_reward())], prefix, pass_reward)


def pooled_metrics(sets: Sequence[tuple[SetResults, float]], prefix: str, pass_reward: float) -> dict[str, float]:
    """The metrics over all the episodes of these sets. Each set comes with its lowest reward."""
    total = metric_sums([episode for results, _ in sets for _, episode in results.episodes()])
    metrics = metric_means(total, prefix)
    metrics.pop(f"{prefix}/reward", None)
    by_set = [results.outcomes(lowest_reward) for results, lowest_reward in sets]
    tasks = [task for set_tasks in by_set for task in set_tasks]
    endings = _count_endings(tasks)
    values = {"episodes": endings.total(), "judged": total["judged"], "lowest_reward": min(low for _, low in sets)}
    values |= {ending: endings[ending] / endings.total() for ending in ("truncated", "failed", "declined")}
    if scored := [outcome.reward for task in tasks for outcome in task if outcome.ending == "scored"]:
        values["reward_finished"] = math.fsum(scored) / len(scored)
    if all(map(_is_measured, by_set)):
        values |= _mean_reward(tasks) | _pass_at_k(tasks, pass_reward)
    return metrics | {f"{prefix}/{name}": float(value) for name, value in values.items()}


def describe_metrics(metrics: Mapping[str, float], prefix: str = "eval") -> str:
    """An evaluation's reward and what it rests on, for the log and a run's summary."""
    values = {name.removeprefix(f"{prefix}/"): value for name, value in metrics.items()}
    details = [f"standard error {values['reward_se']:.3f}"] if "reward_se" in values else []
    if "episodes" not in values:  # Release 0.1.0 stored this evaluation.
        details.append(f"over only the {values['judged']:.0f} episodes that got a reward")
    else:
        details.append(f"{values['episodes']:.0f} episodes")
    endings = {"truncated": "truncated", "failed": "failed", "declined": "without a reward"}
    shares = [f"{values[ending]:.0%} {words}" for ending, words in endings.items() if values.get(ending)]
    if shares and "reward_finished" in values:
        shares.append(f"{values['reward_finished']:.3f} over the rest")
    reward = f"{values['reward']:.3f}" if "reward" in values else "not measured"
    text = f"{reward} ({', '.join(details + shares)})"
    if values.get("relative_rewards"):
        text += ". It leaves out rewards that rank within a group; evaluation.reward can name another"
    return text


def _ending(episode: Sequence[Experience]) -> Ending:
    if episode[-1].truncate_status:
        return "truncated"
    if episode[-1].finish_reason != "stop":
        return "failed"
    return "declined" if episode_reward(episode) is None else "scored"


def _count_endings(tasks: Sequence[Sequence[EpisodeOutcome]]) -> Counter[str]:
    return Counter(outcome.ending for task in tasks for outcome in task)


def _is_measured(tasks: Sequence[Sequence[EpisodeOutcome]]) -> bool:
    """Where most episodes failed or were declined, or all that finished were, a mean would not describe the model."""
    endings = _count_endings(tasks)
    unknown = endings["failed"] + endings["declined"]
    return not unknown or (endings["scored"] > 0 and 2 * unknown <= endings.total())


def _mean_reward(tasks: Sequence[Sequence[EpisodeOutcome]]) -> dict[str, float]:
    sums = np.array([math.fsum(outcome.reward for outcome in task) for task in tasks])
    sizes = np.array([len(task) for task in tasks])
    mean = math.fsum(sums) / sizes.sum()
    if len(tasks) == 1:
        return {"reward": mean}
    residuals = sums - sizes * mean  # A task's samples are not independent, so tasks are the units.
    return {"reward": mean, "reward_se": residuals.std(ddof=1) * math.sqrt(len(tasks)) / sizes.sum()}


def _pass_at_k(tasks: Sequence[Sequence[EpisodeOutcome]], pass_reward: float) -> dict[str, float]:
    counts = [
        (len(task), sum(outcome.ending == "scored" and at_least(outcome.reward, pass_reward) for outcome in task))
        for task in tasks
    ]
    samples = min(size for size, _ in counts)
    return {
        f"pass@{k}": float(np.mean([1 - math.comb(size - passes, k) / math.comb(size, k) for size, passes in counts]))
        for k in {2**power for power in range(samples.bit_length())} | {samples}
    }


log = logging.getLogger(__name__)


async def evaluate(
    config: Config,
    worker: Worker,
    rollouts: RolloutRunner,
    sets: Sequence[TaskDataset],
    version: int,
    earlier: Mapping[str, float] | None = None,
) -> None:
    """The caller must not change the weights meanwhile. The results are stored all at once.

    `earlier` holds the lowest rewards of earlier evaluations, if those are not in the worker's own buffer.
    """
    worker.doing = f"evaluating version {version} on {sum(map(len, sets))} tasks"
    log.info(worker.doing)
    by_set = await asyncio.gather(*(_run_set(config, rollouts, tasks, version) for tasks in sets))
    results = [_results(set_rollouts) for set_rollouts, _ in by_set]
    failures = [failure for set_results in results for failure in set_results.failures]
    if failures and not any(rollout.succeeded for set_rollouts, _ in by_set for rollout in set_rollouts):
        await worker.write(rollout_scheduler.put_failures, failures)
        raise RollbookError(
            f"No held-out task could be scored. The {failures[0].stage} failed: {failures[0].error}. "
            "The `failures` view has the tracebacks."
        )
    if not earlier:
        earlier = await asyncio.to_thread(worker.storage.read, lowest_rewards_before, version)
    metrics = _metrics(config, [tasks.settings for tasks in sets], results, earlier)
    if left_out := {judge for _, judges in by_set for judge in judges}:
        metrics["eval/relative_rewards"] = float(len(left_out))
    entries = [GroupInsert(group, evaluation=True) for set_results in results for group in set_results.groups]
    await worker.write(rollout_scheduler.store_evaluation, version, entries, failures, metrics)
    log.info("version %d: held-out reward %s", version, describe_metrics(metrics))


async def _run_set(
    config: Config, rollouts: RolloutRunner, tasks: TaskDataset, version: int
) -> tuple[list[Rollout], list[RewardRunner]]:
    """Return each task's rollout, and the rewards that were left out of them."""
    samples = config.evaluation.samples
    played = await asyncio.gather(*(rollouts.play(task, f"{task.id}@{version}", samples, True) for task in tasks))
    # A batch reward that is named for evaluation, such as maj@k, may well be meant to compare a task's samples.
    is_deliberate = samples > 1 and (tasks.settings.reward is not None or config.evaluation.reward is not None)
    left_out = [] if is_deliberate else await _relative_rewards(rollouts.rewards.of(played[0].task), played)
    return await asyncio.gather(*(rollouts.finish(group, left_out) for group in played)), left_out


async def _relative_rewards(judges: Sequence[RewardRunner], played: Sequence[Played]) -> list[RewardRunner]:
    finished = [(group.task, episode) for group in played for episode in group.episodes if episode.needs_scoring]
    for judge in judges:
        if judge.batch and not judge.relative and await is_relative(judge, finished):
            judge.relative = True
            log.warning(
                "The reward %s ranks the responses within a group, so its mean says nothing about the model. "
                "Evaluation leaves it out. evaluation.reward can name another reward for held-out tasks.",
                judge.name,
            )
    return [judge for judge in judges if judge.relative]


def _results(rollouts: Sequence[Rollout]) -> SetResults:
    groups = [rollout.group for rollout in rollouts if rollout.group]
    return SetResults(groups, [failure for rollout in rollouts for failure in rollout.failures])


def _metrics(
    config: Config, sets: Sequence[TaskSet], results: Sequence[SetResults], earlier: Mapping[str, float]
) -> dict[str, float]:
    """The lowest reward carries over from earlier evaluations, and between sets that are scored alike.

    Otherwise a model that is truncated wherever it used to get -1 would be counted 0 there.
    """
    prefixes = [f"eval/{settings.name}" if config.evaluation.sets else "eval" for settings in sets]
    scorers = [config.evaluator().for_set(settings) for settings in sets]
    seen = [
        min(set_results.lowest_reward(), earlier.get(f"{prefix}/lowest_reward", 0.0))
        for prefix, set_results in zip(prefixes, results, strict=True)
    ]
    lowest = [min(low for other, low in zip(scorers, seen, strict=True) if other == scorer) for scorer in scorers]
    pairs, pass_reward = list(zip(results, lowest, strict=True)), config.evaluation.pass_reward
    metrics = pooled_metrics(pairs, "eval", pass_reward)
    if config.evaluation.sets:
        for prefix, pair in zip(prefixes, pairs, strict=True):
            metrics |= pooled_metrics([pair], prefix, pass_reward)
    return metrics


def lowest_rewards_before(db: Database, version: int) -> dict[str, float]:
    """The least value of each `lowest_reward` metric in the evaluations of earlier versions."""
    name, step, value = measurements.c.name, measurements.c.step, measurements.c.value
    query = sa.select(name, sa.func.min(value)).where(name.like("eval%/lowest_reward"), step < version).group_by(name)
    return {row[0]: row[1] for row in db.execute(query)}
