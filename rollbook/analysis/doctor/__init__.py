"""Look for the faults that spoil RL runs. docs/inspecting.md gives each check's thresholds."""

from collections.abc import Iterator

from rollbook.analysis.doctor import checks
from rollbook.analysis.doctor.context import Finding, RunStats
from rollbook.buffer.storages.base import Storage

CHECKS = (
    checks.cut_offs,
    checks.repeated_replies,
    checks.collapsed_replies,
    checks.no_reward_spread,
    checks.reward_tracks_length,
    checks.logprob_gap,
    checks.entropy_collapse,
    checks.stale_drops,
    checks.stale_training,
    checks.untrained_tokens,
    checks.failing_tasks,
    checks.eval_in_training,
)


def run_checks(storage: Storage) -> Iterator[Finding | None]:
    """Each check's result, as it comes."""
    patient = RunStats(storage)
    for check in CHECKS:
        yield check(patient)
