"""An evaluation's metrics, from the groups of its tasks."""

import math
from collections.abc import Sequence

import numpy as np

from rollbook.buffer.tally import means, tally_of
from rollbook.experience import Experience, Group, episode_reward, episodes


def metrics_of(groups: Sequence[Group], prefix: str, pass_reward: float) -> dict[str, float]:
    tasks = [[[group.experiences[p] for p in own] for own in episodes(group.experiences)] for group in groups]
    total = tally_of([episode for task in tasks for episode in task])
    metrics = means(total, prefix) | {f"{prefix}/judged": float(total["judged"])}
    judged = [own for task in tasks if (own := [r for r in map(episode_reward, task) if r is not None])]
    if len(judged) > 1:  # a task's samples are not independent, so tasks are the units
        residuals = np.array([sum(own) - len(own) * metrics[f"{prefix}/reward"] for own in judged])
        metrics[f"{prefix}/reward_se"] = float(residuals.std(ddof=1) * math.sqrt(len(judged)) / total["judged"])
    counts = [(len(task), sum(_passes(episode, pass_reward) for episode in task)) for task in tasks]
    most = min((size for size, _ in counts), default=0) if judged else 0
    for k in {2**power for power in range(most.bit_length())} | {most} - {0}:
        metrics[f"{prefix}/pass@{k}"] = float(np.mean([1 - math.comb(n - c, k) / math.comb(n, k) for n, c in counts]))
    return metrics


def _passes(episode: Sequence[Experience], pass_reward: float) -> bool:
    reward = episode_reward(episode)
    return episode[-1].finish_reason == "stop" and reward is not None and reward >= pass_reward
