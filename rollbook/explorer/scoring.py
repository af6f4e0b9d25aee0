"""An evaluation's metrics, from the groups of its tasks.

Every episode counts. A mean over only those that got a reward would rise as the model runs out of tokens, crashes the
workflow or confounds the reward on the tasks that it cannot solve.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rollbook.buffer.control.reserving import Failure
from rollbook.buffer.tally import means, tally_of
from rollbook.experience import Experience, Group, episode_reward, episodes
from rollbook.rounding import at_least

Ending = Literal["scored", "truncated", "failed", "declined"]


@dataclass(frozen=True)
class Outcome:
    """How an episode ended, and the reward that it counts as."""

    ending: Ending
    reward: float


@dataclass(frozen=True)
class SetResults:
    """The episodes of one held-out set."""

    groups: Sequence[Group]
    failures: Sequence[Failure] = ()

    def lowest_reward(self) -> float:
        """The lower of 0 and the worst reward of a finished episode."""
        finished = (episode for _, episode in self.episodes() if episode[-1].finish_reason == "stop")
        return min([0.0, *(reward for reward in map(episode_reward, finished) if reward is not None)])

    def episodes(self) -> list[tuple[str, list[Experience]]]:
        """Each episode's records, with its group's id."""
        return [
            (group.id, [group.experiences[position] for position in positions])
            for group in self.groups
            for positions in episodes(group.experiences)
        ]

    def outcomes(self, lowest_reward: float) -> list[list[Outcome]]:
        """The outcomes of each task's episodes. One without a reward counts as `lowest_reward`."""
        failed = {failure.episode_id for failure in self.failures}
        by_task = defaultdict(list)
        for failure in self.failures:  # An episode that fails before its first response has no records.
            by_task[failure.group_id].append(Outcome("failed", lowest_reward))
        for group_id, episode in self.episodes():
            if episode[-1].episode_id not in failed:
                reward = episode_reward(episode)
                by_task[group_id].append(Outcome(_ending(episode), lowest_reward if reward is None else reward))
        return list(by_task.values())


def metrics_of(groups: Sequence[Group], prefix: str, pass_reward: float) -> dict[str, float]:
    """The metrics of a single set in which no episode failed."""
    results = SetResults(groups)
    return pooled_metrics([(results, results.lowest_reward())], prefix, pass_reward)


def pooled_metrics(sets: Sequence[tuple[SetResults, float]], prefix: str, pass_reward: float) -> dict[str, float]:
    """The metrics over all the episodes of these sets. Each set comes with its lowest reward."""
    total = tally_of([episode for results, _ in sets for _, episode in results.episodes()])
    metrics = means(total, prefix)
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


def describe(metrics: Mapping[str, float], prefix: str = "eval") -> str:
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


def _count_endings(tasks: Sequence[Sequence[Outcome]]) -> Counter[str]:
    return Counter(outcome.ending for task in tasks for outcome in task)


def _is_measured(tasks: Sequence[Sequence[Outcome]]) -> bool:
    """Where most episodes failed or were declined, or all that finished were, a mean would not describe the model."""
    endings = _count_endings(tasks)
    unknown = endings["failed"] + endings["declined"]
    return not unknown or (endings["scored"] > 0 and 2 * unknown <= endings.total())


def _mean_reward(tasks: Sequence[Sequence[Outcome]]) -> dict[str, float]:
    sums = np.array([math.fsum(outcome.reward for outcome in task) for task in tasks])
    sizes = np.array([len(task) for task in tasks])
    mean = math.fsum(sums) / sizes.sum()
    if len(tasks) == 1:
        return {"reward": mean}
    residuals = sums - sizes * mean  # A task's samples are not independent, so tasks are the units.
    return {"reward": mean, "reward_se": residuals.std(ddof=1) * math.sqrt(len(tasks)) / sizes.sum()}


def _pass_at_k(tasks: Sequence[Sequence[Outcome]], pass_reward: float) -> dict[str, float]:
    counts = [
        (len(task), sum(outcome.ending == "scored" and at_least(outcome.reward, pass_reward) for outcome in task))
        for task in tasks
    ]
    samples = min(size for size, _ in counts)
    return {
        f"pass@{k}": float(np.mean([1 - math.comb(size - passes, k) / math.comb(size, k) for size, passes in counts]))
        for k in {2**power for power in range(samples.bit_length())} | {samples}
    }
