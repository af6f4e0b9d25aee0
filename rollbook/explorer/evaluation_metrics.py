"""Compute the `eval/` metrics from the results of the held-out tasks.

Every episode counts in the mean. A mean over only those that got a reward would rise as the model runs out of tokens,
crashes the workflow or confounds the reward on the tasks that it cannot solve.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from rollbook.buffer.metrics import metric_means, metric_sums
from rollbook.config import Config
from rollbook.coordinator.rollout_scheduler import EpisodeFailure
from rollbook.data.dataset import TaskDataset
from rollbook.experience import Experience, Group, episode_positions, episode_reward
from rollbook.utils.rounding import at_least

Ending = Literal["scored", "truncated", "failed", "declined"]  # A reward declines an episode by returning None.


class EpisodeOutcome(NamedTuple):
    ending: Ending
    reward: float  # An episode without a reward has its set's lowest reward here.


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """What one held-out task adds to the metrics. Explorers exchange it as JSON."""

    episodes: list[tuple[Ending, float | None]]  # how each episode ended, and its reward
    lowest_reward: float  # the minimum of 0 and the rewards of the episodes that finished
    sums: dict[str, float]  # the `metric_sums` of its records

    @classmethod
    def of(cls, group: Group | None, failures: Sequence[EpisodeFailure] = ()) -> Self:
        records = group.experiences if group else []
        episodes = [[records[position] for position in positions] for positions in episode_positions(records)]
        failed_ids = {failure.episode_id for failure in failures}
        # An episode that fails before its first response has no records.
        outcomes: list[tuple[Ending, float | None]] = [("failed", None)] * len(failures)
        outcomes += [
            (_ending(episode), episode_reward(episode))
            for episode in episodes
            if episode[-1].episode_id not in failed_ids
        ]
        rewards = [episode_reward(episode) or 0.0 for episode in episodes if episode[-1].finish_reason == "stop"]
        return cls(outcomes, min([0.0, *rewards]), dict(metric_sums(episodes)))


@dataclasses.dataclass
class SetResults:
    """The tasks of one held-out set. An episode without a reward counts as `lowest_reward`."""

    tasks: Sequence[TaskResult]
    lowest_reward: float = 0.0

    def outcomes(self) -> list[list[EpisodeOutcome]]:
        """Return the outcomes of the episodes, grouped by task."""
        lowest = self.lowest_reward
        return [
            [EpisodeOutcome(ending, lowest if reward is None else reward) for ending, reward in task.episodes]
            for task in self.tasks
        ]


def all_metrics(
    config: Config, datasets: Sequence[TaskDataset], results: Sequence[SetResults], earlier_lowest: Mapping[str, float]
) -> dict[str, float]:
    """Set each set's lowest reward, and return the metrics of all sets together and of each named set.

    The lowest reward is at most 0. It carries over from earlier evaluations, and between sets that are scored alike.
    Otherwise a model that is truncated wherever it used to get -1 would be counted 0 there.
    """
    prefixes = [f"eval/{dataset.settings.name}" if config.evaluation.sets else "eval" for dataset in datasets]
    scorings = [config.evaluator().for_set(dataset.settings) for dataset in datasets]
    lowest_by_set = [
        min(*(task.lowest_reward for task in result.tasks), earlier_lowest.get(f"{prefix}/lowest_reward", 0.0))
        for prefix, result in zip(prefixes, results, strict=True)
    ]
    for result, scoring in zip(results, scorings, strict=True):
        result.lowest_reward = min(low for low, other in zip(lowest_by_set, scorings, strict=True) if other == scoring)
    metrics = pooled_metrics(results, "eval", config.evaluation.pass_reward)
    if config.evaluation.sets:
        for prefix, result in zip(prefixes, results, strict=True):
            metrics |= pooled_metrics([result], prefix, config.evaluation.pass_reward)
    return metrics


def pooled_metrics(results: Sequence[SetResults], prefix: str, pass_reward: float) -> dict[str, float]:
    """Return the metrics over all the episodes of these sets."""
    sums: Counter[str] = Counter()
    for result in results:
        for task_result in result.tasks:
            sums.update(task_result.sums)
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
