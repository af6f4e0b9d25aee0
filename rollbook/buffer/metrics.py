"""Sums over a group's episodes. They add up across groups, and give the means that are logged as metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook.experience import Experience, episode_reward

_MEANS = {
    "reward": ("reward", "judged"),
    "truncated": ("truncated", "episodes"),
    "response_tokens": ("response_tokens", "episodes"),
    "entropy": ("surprise", "scored_tokens"),
}


def metric_sums(episodes: Sequence[Sequence[Experience]]) -> Counter[str]:
    """The records must be as generated. Numbers under `metrics` in an episode's `info` are summed too."""
    rewards = [reward for episode in episodes if (reward := episode_reward(episode)) is not None]
    records = [record for episode in episodes for record in episode]
    scored = [record.logprobs[record.action_mask] for record in records if record.logprobs is not None]
    sums: Any = Counter(episodes=len(episodes), judged=len(rewards), scored_tokens=sum(map(len, scored)))
    sums["reward"], sums["surprise"] = sum(rewards), -float(np.concatenate([[], *scored]).sum())
    sums["truncated"] = sum(any(record.truncate_status for record in episode) for episode in episodes)
    sums["response_tokens"] = sum(int(np.count_nonzero(record.action_mask)) for record in records)
    for episode in episodes:
        if not isinstance(own := episode[-1].info.get("metrics"), dict):
            continue
        for name, value in own.items():
            if isinstance(value, int | float):
                sums[f"sum:{name}"] += value
                sums[f"count:{name}"] += 1
    return Counter(sums)


def metric_means(total: Mapping[str, float], prefix: str) -> dict[str, float]:
    users = [key.removeprefix("sum:") for key in total if key.startswith("sum:")]
    pairs = ({name: (f"sum:{name}", f"count:{name}") for name in users} | _MEANS).items()
    return {f"{prefix}/{name}": total.get(part, 0) / total[whole] for name, (part, whole) in pairs if total.get(whole)}
