"""`rollbook doctor`: checks a stored run for common RL problems. docs/inspecting.md lists the thresholds."""

from collections.abc import Iterator
from dataclasses import dataclass

from rollbook.analysis.doctor import checks
from rollbook.analysis.doctor.context import IS_ROLLOUT, Finding, RunStats
from rollbook.buffer.storages.base import Storage

_EVIDENCE = {  # What a check needs to examine, and the rows that show that a run has some.
    "rollouts": f"experiences WHERE {IS_ROLLOUT}",
    "episodes": "experiences UNION ALL SELECT 1 FROM failures",
    "episodes of three turns": f"experiences WHERE {IS_ROLLOUT} AND turn = 2",
    "scored rollouts": f"experiences WHERE {IS_ROLLOUT} AND reward IS NOT NULL",
    "logprob gaps": "metrics WHERE name = 'train/logprob_gap'",
    "entropy metrics": "metrics WHERE name = 'rollout/entropy' AND value IS NOT NULL",
    "steps on rollouts": "metrics WHERE name = 'train/staleness'",
    "tool calls": "tool_calls",
    "evaluations": "experiences WHERE split = 'eval'",
}

CHECKS = {
    "cut_offs": (checks.truncated_episodes, "rollouts"),
    "repeated_replies": (checks.repeated_responses, "episodes of three turns"),
    "collapsed_replies": (checks.collapsed_responses, "rollouts"),
    "no_reward_spread": (checks.no_reward_spread, "scored rollouts"),
    "reward_tracks_length": (checks.reward_tracks_length, "scored rollouts"),
    "logprob_gap": (checks.logprob_gap, "logprob gaps"),
    "entropy_collapse": (checks.entropy_collapse, "entropy metrics"),
    "stale_drops": (checks.stale_drops, "rollouts"),
    "stale_training": (checks.stale_training, "steps on rollouts"),
    "untrained_tokens": (checks.untrained_tokens, "rollouts"),
    "failing_tasks": (checks.failing_tasks, "episodes"),
    "malformed_tool_calls": (checks.malformed_tool_calls, "tool calls"),
    "failing_tool_calls": (checks.failing_tool_calls, "tool calls"),
    "eval_in_training": (checks.eval_in_training, "evaluations"),
}


@dataclass(frozen=True)
class CheckResult:
    """A check has passed if it has no finding and lacks nothing."""

    check: str
    finding: Finding | None = None
    lacks: str | None = None  # What the check examines, if the run has none of it.


def run_checks(storage: Storage) -> Iterator[CheckResult]:
    """Yield the result of each check as soon as it is known."""
    has_evidence: dict[str, bool] = {}
    stats = RunStats(storage)
    for name, (check, evidence) in CHECKS.items():
        if evidence not in has_evidence:
            has_evidence[evidence] = bool(stats.fetch(f"SELECT 1 FROM {_EVIDENCE[evidence]} LIMIT 1"))
        yield CheckResult(name, check(stats)) if has_evidence[evidence] else CheckResult(name, lacks=evidence)
