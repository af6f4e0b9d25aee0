"""Look for the faults that spoil RL runs. docs/inspecting.md gives each check's thresholds."""

from collections.abc import Iterator

from rollbook.analysis.doctor import replies, rewards, training
from rollbook.analysis.doctor.patient import Finding, Patient
from rollbook.buffer.storages.base import Storage

CHECKS = (
    replies.cut_offs,
    replies.repeated_replies,
    replies.collapsed_replies,
    rewards.no_reward_spread,
    rewards.reward_tracks_length,
    training.logprob_gap,
    training.entropy_collapse,
    training.stale_drops,
    training.stale_training,
    training.untrained_tokens,
    rewards.failing_tasks,
    rewards.eval_in_training,
)


def examine(storage: Storage) -> Iterator[Finding | None]:
    """Each check's result, as it comes."""
    patient = Patient(storage)
    for check in CHECKS:
        yield check(patient)
