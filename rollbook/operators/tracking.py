"""One group on its way through the pipeline, and the checks on what an operator may do to its records."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollbook import experience
from rollbook.buffer.filter_result import CHANGEABLE_FIELDS
from rollbook.experience import Experience, Group, construct_unchecked, episode_positions, values_equal
from rollbook.operators import step_rewards
from rollbook.operators.dependence import dependent_turns
from rollbook.operators.step_rewards import RecordsByPosition


def failure_reason(episode: Sequence[Experience]) -> str | None:
    """Return why an episode did not finish: `error`, `abort` or its truncate status. Return None if it finished."""
    for reason in ("error", "abort"):
        if any(record.finish_reason == reason for record in episode):
            return reason
    return next((record.truncate_status for record in episode if record.truncate_status), None)


def sampled_tokens(record: Experience) -> int:
    """Count the tokens that the policy sampled, including those that an operator has masked since."""
    generated = record.generated if isinstance(record, _TrackedRecord) else record
    return int(np.count_nonzero(generated.action_mask))


@dataclass(frozen=True, kw_only=True, eq=False)
class _TrackedRecord(Experience):
    """A record as operators see it. It knows which record it is a copy of, and `replace` preserves that."""

    position: int = field(repr=False)  # its index in the group
    generated: Experience = field(repr=False)  # the record before any operator changed it


class TrackedGroup:
    """One group on its way through the pipeline. Records are identified by their position in the group."""

    def __init__(self, group: Group) -> None:
        self.records: list[Experience] = [
            construct_unchecked(_TrackedRecord, vars(record.replace()) | {"position": position, "generated": record})
            for position, record in enumerate(group.experiences)
        ]
        self._generated = group.experiences
        self.episodes = episode_positions(self.records)
        self.dropped_by: dict[int, str] = {}  # in the order of dropping
        self.masked_by: dict[int, str] = {}  # the operator that masked a record's last trainable token
        self.unfinished: dict[int, str] = {}  # the `failure_reason` of each record whose episode has one
        for episode in self.episodes:
            if reason := failure_reason([self.records[position] for position in episode]):
                self.unfinished |= dict.fromkeys(episode, reason)

    def remaining(self, episode: Sequence[int] | None = None) -> RecordsByPosition:
        """Return the records of the group, or of one episode, that have not been dropped."""
        positions = episode or range(len(self.records))
        return {position: self.records[position] for position in positions if position not in self.dropped_by}

    def drop(self, positions: Iterable[int], reason: str) -> None:
        """Drop records. One that was dropped before keeps its first reason."""
        for position in positions:
            self.dropped_by.setdefault(position, reason)

    def update(self, operator_name: str, kept: RecordsByPosition) -> None:
        """Take on an operator's result. A turn that it dropped takes along the later turns that depend on it."""
        dropped = self.remaining().keys() - kept.keys()
        self.drop(dropped, operator_name)
        for episode in self.episodes:
            if not dropped.isdisjoint(episode) and self.remaining(episode):
                turns = {position: self._generated[position] for position in episode}
                self.drop(dependent_turns(turns, dropped), operator_name)
        for position, record in kept.items():
            self.records[position] = record
            if not record.action_mask.any() and sampled_tokens(record):
                self.masked_by.setdefault(position, operator_name)

    def why_empty(self, position: int) -> str:
        """Return the reason why a record has no trainable tokens."""
        return self.masked_by.get(position) or self.records[position].truncate_status or "no_trainable_tokens"

    def mark_lost_truncations(self) -> None:
        """Mark the remaining turns of each episode whose truncated turn was dropped.

        The trainer does not see dropped turns, but must know that this episode's reward leaves out its step rewards.
        """
        for episode in self.episodes:
            turns = self.remaining(episode)
            if episode[0] in self.unfinished and not any(record.truncate_status for record in turns.values()):
                for position, record in turns.items():
                    if record.step_rewards is not None:
                        self.records[position] = record.replace(info=record.info | {step_rewards.TRUNCATED: True})


def validate(returned: object, before: RecordsByPosition, group: Group) -> RecordsByPosition:
    """Check that an operator returned its own records with only the allowed changes, and key them by position."""
    if not isinstance(returned, Iterable):
        raise TypeError(f"it must return the records to keep, not {returned!r:.80}")
    kept: RecordsByPosition = {}
    for record in returned:
        is_known = isinstance(record, _TrackedRecord) and record.position in before
        if not is_known or record.generated is not group.experiences[record.position] or record.position in kept:
            raise TypeError("it may return only the records that it was given, or their `replace` copies, once")
        for name in experience.FIELDS:
            # `dataclasses.replace` resets the layout, and the stored record keeps it anyway.
            if name not in (*CHANGEABLE_FIELDS, "message_layout") and not values_equal(
                getattr(record, name), getattr(record.generated, name)
            ):
                raise ValueError(f"it changed {name}, but may change only {', '.join(CHANGEABLE_FIELDS)}")
        if np.any(record.action_mask & ~record.generated.action_mask):
            raise ValueError("it unmasked tokens that the policy did not sample")
        kept[record.position] = record.replace()  # This validates an `info` that was changed in place.
    return kept


def count_changes(before: RecordsByPosition, after: RecordsByPosition) -> dict[str, int]:
    def count_changed(*fields: str) -> int:
        return sum(
            any(not values_equal(getattr(before[position], key), getattr(record, key)) for key in fields)
            for position, record in after.items()
        )

    return {
        "dropped": len(before) - len(after),
        "masked": count_changed("action_mask"),
        "changed": count_changed("reward", "priority", "info"),
    }
