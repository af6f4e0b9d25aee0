"""Rollout metrics. Each group stores sums, which are added up over a batch and then divided to give the means."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollbook.experience import Experience, episode_reward

_RATIOS = {  # The name of each metric, and the stored keys of its numerator and denominator.
    "reward": ("reward", "judged"),  # "judged" counts the episodes that have a reward.
    "truncated": ("truncated", "episodes"),
    "response_tokens": ("response_tokens", "episodes"),
    "entropy": ("surprise", "scored_tokens"),  # "surprise" sums the negative logprobs of the sampled tokens.
}


def metric_sums(episodes: Sequence[Sequence[Experience]]) -> Counter[str]:
    """Return the sums behind the rollout metrics, for episodes that no operator has changed yet.

    The numbers under `info["metrics"]` in the last record of an episode are summed too, as are the reward's parts.
    """
    rewards = [reward for episode in episodes if (reward := episode_reward(episode)) is not None]
    records = [record for episode in episodes for record in episode]
    logprobs = [record.logprobs[record.action_mask] for record in records if record.logprobs is not None]
    sums: Any = Counter(episodes=len(episodes), judged=len(rewards), scored_tokens=sum(map(len, logprobs)))
    sums["reward"] = sum(rewards)
    sums["surprise"] = -float(np.concatenate([[], *logprobs]).sum())
    sums["truncated"] = sum(any(record.truncate_status for record in episode) for episode in episodes)
    sums["response_tokens"] = sum(int(np.count_nonzero(record.action_mask)) for record in records)
    for episode in episodes:
        for key, prefix in (("metrics", ""), ("rewards", "reward/")):
            values = episode[-1].info.get(key)
            for name, value in values.items() if isinstance(values, dict) else ():
                if isinstance(value, int | float):
                    sums[f"sum:{prefix}{name}"] += value
                    sums[f"count:{prefix}{name}"] += 1
    return sums


def metric_means(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    """Turn the output of `metric_sums` into means named `prefix/name`. A metric with nothing to average is omitted."""
    custom_names = [key.removeprefix("sum:") for key in sums if key.startswith("sum:")]
    ratios = {name: (f"sum:{name}", f"count:{name}") for name in custom_names} | _RATIOS
    return {
        f"{prefix}/{name}": sums.get(total, 0) / sums[count]
        for name, (total, count) in ratios.items()
        if sums.get(count)
    }


def rollout_metrics(groups: Iterable[tuple[str | None, Mapping[str, float]]]) -> dict[str, float]:
    """Return the `rollout/` metrics of a step from each group's source and sums, over all groups and by source."""
    totals: Counter[str] = Counter()
    by_source: dict[str, Counter[str]] = defaultdict(Counter)
    for source, sums in groups:
        totals.update(sums)
        if source is not None:
            by_source[source].update(sums)
    metrics: dict[str, float] = {}
    for source, source_sums in by_source.items():
        metrics |= metric_means(source_sums, f"rollout/{source}")
    return metrics | metric_means(totals, "rollout")
