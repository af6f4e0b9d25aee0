"""Run the configured operators on a group, and decide which of its records can be trained on."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from rollbook import errors, experience, plugins
from rollbook.buffer.filter_result import CHANGEABLE_FIELDS, FilterResult
from rollbook.buffer.metrics import metric_sums
from rollbook.config import Config
from rollbook.config.resume import canonical_spec
from rollbook.experience import Experience, Group, construct_unchecked, episode_positions, episode_reward, values_equal
from rollbook.operators import step_rewards
from rollbook.operators.step_rewards import RecordsByPosition
from rollbook.utils.concurrency import call_user_code


class OperatorError(errors.RollbookError):
    """An operator raised an exception, or returned something that it may not."""


class Pipeline:
    """Runs operators on one group at a time, between two rules that no operator can override.

    1. Before the operators, an episode that did not finish loses its reward, or gets `truncated_reward` if it was
       truncated. The explorer has done the same to the stored `raw_reward`, which is all that evaluations see. Here it
       is done from the current config, because imported and replayed groups have not passed through that explorer.
    2. After the operators, records that cannot be trained on are dropped: those of unfinished episodes, those that
       lack a reward that the algorithm needs, and those of a group with no trainable tokens.

    With `all_or_nothing`, a group that loses any record is dropped entirely, as a preference pair must be.
    `train_truncated` says whether truncated episodes are exempt from rule 2. By default they are if there is a
    `truncated_reward`.
    """

    def __init__(
        self,
        specs: Sequence[plugins.Spec],
        truncated_reward: float | None,
        needs_reward: bool,
        timeout: float,
        all_or_nothing: bool = False,
        train_truncated: bool | None = None,
    ) -> None:
        self.all_or_nothing = all_or_nothing
        self.train_truncated = train_truncated
        self._operators = [(plugins.label("operator", spec), plugins.build("operator", spec)) for spec in specs]
        self._truncated_reward = truncated_reward
        self._needs_reward = needs_reward
        self._timeout = timeout
        settings = [[canonical_spec("operator", spec) for spec in specs], truncated_reward, needs_reward]
        if train_truncated is not None:
            settings.append(train_truncated)
        self.signature = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        algorithm = plugins.build("algorithm", config.trainer.algorithm)
        implicit = ["rollbook.operators.builtin:rejected_side"] if config.purpose == "sft" else []
        return cls(
            [*implicit, *config.operators],
            truncated_reward=config.explorer.truncated_reward if config.purpose == "rollouts" else None,
            needs_reward=algorithm.needs_reward,
            timeout=config.explorer.timeout,
            all_or_nothing=config.purpose == "preference",
            train_truncated=getattr(algorithm, "train_truncated", None),
        )

    async def apply(self, group: Group) -> FilterResult:
        state = _GroupState(group)
        for position, reason in state.unfinished.items():
            reward = self._truncated_reward if reason.endswith("truncated") else None
            state.records[position] = state.records[position].replace(reward=reward)
        metrics = metric_sums([[state.records[position] for position in episode] for episode in state.episodes])

        for name, operator in self._operators:
            before = state.remaining()
            after = await self._call(name, operator, before, group) if before else {}
            metrics.update(_operator_metrics(name, before, after))
            state.update(name, after)
        # A dropped group is attributed to the operator that took its last record, or else to the commonest reason.
        group_dropped_by = None if state.remaining() else list(state.dropped_by.values())[-1]

        state.mark_lost_truncations()
        self._drop_untrainable(state)
        remaining = state.remaining().values()
        if not remaining and not group_dropped_by:
            group_dropped_by = Counter(state.dropped_by.values()).most_common(1)[0][0]
        priorities = [record.priority for record in remaining if record.priority is not None]
        return FilterResult(
            records=state.records,
            dropped_by=[state.dropped_by.get(position) for position in range(len(state.records))],
            group_dropped_by=group_dropped_by,
            priority=max(priorities, default=group.priority),
            metric_sums=metrics,
            signature=self.signature,
        )

    def drop(self, group: Group, reason: str) -> FilterResult:
        """Return the result for a group that is dropped before any operator sees it."""
        records = group.experiences
        return FilterResult(records, [reason] * len(records), reason, group.priority, {}, self.signature)

    async def _call(
        self, name: str, operator: Callable[..., object], before: RecordsByPosition, group: Group
    ) -> RecordsByPosition:
        """Call one operator on copies of the records, and return the records that it keeps."""
        try:
            copies = [record.replace() for record in before.values()]
            after = _validate(await call_user_code(operator, copies, timeout=self._timeout), before, group)
            unbound = operator.func if isinstance(operator, functools.partial) else operator  # a function with options
            return step_rewards.follow_rescaling(before, after) if getattr(unbound, "rescales_rewards", True) else after
        except Exception as error:
            raise OperatorError(
                f"The operator {name} failed on group {group.id}: {errors.describe_failure(error)}. "
                "The group is stored. Fix the operator and run the same command again."
            ) from error

    def _drop_untrainable(self, state: "_GroupState") -> None:
        train_truncated = self._truncated_reward is not None if self.train_truncated is None else self.train_truncated
        for position, reason in state.unfinished.items():
            if not (train_truncated and reason.endswith("truncated")):
                state.drop([position], reason)
        if self._needs_reward:
            for episode in state.episodes:
                if episode_reward(state.remaining(episode).values()) is None:
                    state.drop(episode, "no_reward")
        if not any(record.action_mask.any() for record in state.remaining().values()):
            for position in state.remaining():
                state.drop([position], state.why_empty(position))
        if self.all_or_nothing:
            empty = [position for position, record in state.remaining().items() if not record.action_mask.any()]
            if reasons := [*state.dropped_by.values(), *map(state.why_empty, empty)]:
                state.dropped_by = dict.fromkeys(range(len(state.records)), reasons[0]) | state.dropped_by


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


class _GroupState:
    """One group on its way through the pipeline. Records are identified by their position in the group."""

    def __init__(self, group: Group) -> None:
        self.records: list[Experience] = [
            construct_unchecked(_TrackedRecord, vars(record.replace()) | {"position": position, "generated": record})
            for position, record in enumerate(group.experiences)
        ]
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
        self.drop(self.remaining().keys() - kept.keys(), operator_name)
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


def _validate(returned: object, before: RecordsByPosition, group: Group) -> RecordsByPosition:
    """Check that an operator returned its own records with only the allowed changes, and key them by position."""
    if not isinstance(returned, Iterable):
        raise TypeError(f"it must return the records to keep, not {returned!r:.80}")
    kept: RecordsByPosition = {}
    for record in returned:
        is_known = isinstance(record, _TrackedRecord) and record.position in before
        if not is_known or record.generated is not group.experiences[record.position] or record.position in kept:
            raise TypeError("it may return only the records that it was given, or their `replace` copies, once")
        for name in experience.FIELDS:
            if name not in CHANGEABLE_FIELDS and not values_equal(
                getattr(record, name), getattr(record.generated, name)
            ):
                raise ValueError(f"it changed {name}, but may change only {', '.join(CHANGEABLE_FIELDS)}")
        if np.any(record.action_mask & ~record.generated.action_mask):
            raise ValueError("it unmasked tokens that the policy did not sample")
        kept[record.position] = record.replace()  # This validates an `info` that was changed in place.
    return kept


def _operator_metrics(name: str, before: RecordsByPosition, after: RecordsByPosition) -> dict[str, int]:
    def count_changed(*fields: str) -> int:
        return sum(
            any(not values_equal(getattr(before[position], key), getattr(record, key)) for key in fields)
            for position, record in after.items()
        )

    return {
        f"operator/{name}/dropped": len(before) - len(after),
        f"operator/{name}/masked": count_changed("action_mask"),
        f"operator/{name}/changed": count_changed("reward", "priority", "info"),
    }
