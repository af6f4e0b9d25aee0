"""Run the configured operators on a group, between the two rules that no operator can lift."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbook import errors, plugins
from rollbook.buffer.filter_result import CHANGEABLE, FilterResult
from rollbook.buffer.metrics import metric_sums
from rollbook.config import Config
from rollbook.config.resume import canonical_spec
from rollbook.errors import RollbookError
from rollbook.experience import FIELDS, Experience, Group, episode_positions, episode_reward, values_equal
from rollbook.operators import marks, step_rewards
from rollbook.operators.step_rewards import follow_rescaling
from rollbook.utils.concurrency import call_user_code


class OperatorError(RollbookError):
    """An operator raised, or returned what it may not."""


class Pipeline:
    """Before the operators, unfinished episodes lose their reward. After them, whatever cannot train is dropped."""

    def __init__(
        self,
        specs: Sequence[plugins.Spec],
        truncated_reward: float | None,
        needs_reward: bool,
        timeout: float,
        whole: bool = False,
        train_truncated: bool | None = None,
    ) -> None:
        """With `whole`, a group that loses a record is dropped altogether, as a preference pair must be.

        `train_truncated` says whether a truncated episode may train. With None it may if it has a `truncated_reward`.
        """
        self.whole, self.train_truncated = whole, train_truncated
        self._operators = [(plugins.label("operator", spec), plugins.build("operator", spec)) for spec in specs]
        self._truncated_reward, self._needs_reward, self._timeout = truncated_reward, needs_reward, timeout
        settings = [truncated_reward, needs_reward, *([] if train_truncated is None else [train_truncated])]
        described = json.dumps([[canonical_spec("operator", spec) for spec in specs], *settings])
        self.signature = hashlib.sha256(described.encode()).hexdigest()[:12]

    @classmethod
    def of(cls, config: Config) -> "Pipeline":
        algorithm = plugins.build("algorithm", config.trainer.algorithm)
        needs_reward, train_truncated = algorithm.needs_reward, getattr(algorithm, "train_truncated", None)
        truncated_reward = config.explorer.truncated_reward if config.purpose == "rollouts" else None
        own = ["rollbook.operators.builtin:rejected_side"] if config.purpose == "sft" else []
        whole = config.purpose == "preference"
        specs = [*own, *config.operators]
        return cls(specs, truncated_reward, needs_reward, config.explorer.timeout, whole, train_truncated)

    async def apply(self, group: Group) -> FilterResult:
        generated = group.experiences
        records = [marks.marked(record, position) for position, record in enumerate(generated)]
        endings = {
            tuple(positions): failure_reason([generated[p] for p in positions])
            for positions in episode_positions(generated)
        }
        barred = {}
        for positions, cause in endings.items():
            if cause:
                reward = self._truncated_reward if cause.endswith("truncated") else None
                may_train = reward is not None if self.train_truncated is None else self.train_truncated
                for position in positions:
                    records[position] = records[position].replace(reward=reward)
                    if not (may_train and cause.endswith("truncated")):
                        barred[position] = cause
        tally = metric_sums([[records[position] for position in positions] for positions in endings])
        dropped: dict[int, str] = {}  # in the order of dropping

        for name, operator in self._operators:
            given = {position: record for position, record in enumerate(records) if position not in dropped}
            kept = await self._run(name, operator, given, group) if given else {}
            tally.update(_counts(name, given, kept))
            dropped.update(dict.fromkeys(given.keys() - kept.keys(), name))
            records = [kept.get(position, record) for position, record in enumerate(records)]

        _remember_truncation(records, endings, dropped)
        last_operator = next(reversed(dropped.values())) if len(dropped) == len(records) else None
        dropped |= self._unfit(records, list(endings), dropped, barred)
        if self.whole:
            emptied = [_why_empty(record) for record in records if not record.action_mask.any()]
            if causes := [*dropped.values(), *emptied]:
                dropped = dict.fromkeys(range(len(records)), causes[0]) | dropped
        group_dropped_by = None
        if len(dropped) == len(records):
            group_dropped_by = last_operator or Counter(dropped.values()).most_common(1)[0][0]
        priorities = [r.priority for p, r in enumerate(records) if r.priority is not None and p not in dropped]
        return FilterResult(
            records=records,
            dropped_by=[dropped.get(position) for position in range(len(records))],
            group_dropped_by=group_dropped_by,
            priority=max(priorities, default=group.priority),
            tally=tally,
            signature=self.signature,
        )

    def drop(self, group: Group, reason: str) -> FilterResult:
        """The verdict on a group that is dropped before any operator sees it."""
        records = group.experiences
        return FilterResult(records, [reason] * len(records), reason, group.priority, {}, self.signature)

    def _unfit(
        self, records: list[Experience], members: list[tuple[int, ...]], dropped: dict[int, str], barred: dict[int, str]
    ) -> dict[int, str]:
        """The reason for each remaining record that cannot be part of a batch."""
        unfit = {position: cause for position, cause in barred.items() if position not in dropped}
        for positions in members:
            left = [position for position in positions if position not in dropped and position not in unfit]
            if self._needs_reward and episode_reward(records[position] for position in left) is None:
                unfit.update(dict.fromkeys(left, "no_reward"))
        left = [position for position in range(len(records)) if position not in dropped and position not in unfit]
        if not any(records[position].action_mask.any() for position in left):
            unfit.update({position: _why_empty(records[position]) for position in left})
        return unfit

    async def _run(self, name: str, operator: Any, given: dict[int, Experience], group: Group) -> dict[int, Experience]:
        try:
            returned = await call_user_code(
                operator, [record.replace() for record in given.values()], timeout=self._timeout
            )
            if not hasattr(returned, "__iter__"):
                raise TypeError(f"it must return the records to keep, not {returned!r:.80}")
            kept: dict[int, Experience] = {}
            for record in returned:
                position, generated = marks.origin(record) or (-1, None)
                if position not in given or generated is not group.experiences[position] or position in kept:
                    raise TypeError("it may return only the records that it was given, or their `replace` copies, once")
                kept[position] = _checked(record, generated, name)
            unbound = operator.func if isinstance(operator, functools.partial) else operator  # a function with options
            return follow_rescaling(given, kept) if getattr(unbound, "rescales_rewards", True) else kept
        except Exception as error:
            raise OperatorError(
                f"The operator {name} failed on group {group.id}: {errors.describe_failure(error)}. "
                "The group is stored. Mend the operator and run the same command again."
            ) from error


def failure_reason(episode: Sequence[Experience]) -> str | None:
    """Why an episode did not finish: `error`, `abort` or its truncate status. None if it did."""
    for broken in ("error", "abort"):
        if any(record.finish_reason == broken for record in episode):
            return broken
    return next((record.truncate_status for record in episode if record.truncate_status), None)


def _remember_truncation(
    records: list[Experience], endings: dict[tuple[int, ...], str | None], dropped: dict[int, str]
) -> None:
    """The trainer does not see dropped turns, but must know that an episode's reward leaves out its step rewards."""
    for positions, cause in endings.items():
        left = [position for position in positions if position not in dropped]
        if cause and not any(records[position].truncate_status for position in left):
            for position in left:
                if records[position].step_rewards is not None:
                    info = records[position].info | {step_rewards.TRUNCATED: True}
                    records[position] = records[position].replace(info=info)


def _checked(record: Experience, generated: Experience, name: str) -> Experience:
    for field in FIELDS:
        if field not in CHANGEABLE and not values_equal(getattr(record, field), getattr(generated, field)):
            raise ValueError(f"it changed {field}, but may change only {', '.join(CHANGEABLE)}")
    if np.any(record.action_mask & ~generated.action_mask):
        raise ValueError("it unmasked tokens that the policy did not choose")
    checked = record.replace()  # which validates an `info` that was changed in place
    if not record.action_mask.any():
        vars(checked).setdefault("_emptied_by", name)
    return checked


def _why_empty(record: Experience) -> str:
    if marks.sampled_tokens(record):
        return str(vars(record)["_emptied_by"])
    return record.truncate_status or "no_trainable_tokens"


def _counts(name: str, given: dict[int, Experience], kept: dict[int, Experience]) -> dict[str, int]:
    def changed(*fields: str) -> int:
        return sum(any(not values_equal(getattr(given[p], f), getattr(kept[p], f)) for f in fields) for p in kept)

    return {
        f"operator/{name}/dropped": len(given) - len(kept),
        f"operator/{name}/masked": changed("action_mask"),
        f"operator/{name}/changed": changed("reward", "priority", "info"),
    }
