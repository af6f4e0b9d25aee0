"""`rollbook apply`: what other operators or another reward would make of a run's rollouts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollbook.analysis.revising import Reviser, kept
from rollbook.buffer import browsing, writing
from rollbook.buffer.browsing import Stored
from rollbook.buffer.storages.base import Storage
from rollbook.experience import Experience, Group
from rollbook.rounding import same_reward

EXAMPLES = 3
ZERO = 1e-9
DROPPED, RESTORED, MASKED, UNMASKED, RESCORED = "dropped", "no longer dropped", "masked", "unmasked", "rescored"
FLIPPED, ZEROED = "advantages change sign", "advantages become zero or cease to be"


@dataclass
class Outcome:
    """Counts of training records, by what changes for them."""

    groups: int = 0
    records: int = 0
    trainable_before: int = 0  # groups
    trainable_after: int = 0
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys((DROPPED, RESTORED, MASKED, UNMASKED, RESCORED, FLIPPED, ZEROED), 0)
    )
    reasons: Counter[str] = field(default_factory=Counter)  # of those dropped
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


async def apply(source: Storage, reviser: Reviser, algorithm: Any, target: Storage | None) -> Outcome:
    """Revise every stored group. `target`, if there is one, gets each with its new verdict, as yet unused."""
    outcome = Outcome()
    if algorithm.needs_values or hasattr(algorithm, "teacher"):  # its advantages come from a model, and none is run
        algorithm = None
        del outcome.counts[FLIPPED], outcome.counts[ZEROED]
    for page in browsing.pages(source):
        before = [stored for stored in page if stored.group and not stored.expert]
        if not target:
            before = [stored for stored in before if not stored.evaluation]
        after = await reviser.revise(before)
        for old, new in zip(before, after, strict=True):
            if not old.evaluation:
                _count(outcome, old, new, algorithm)
        if target:
            entries = [writing.Entry(new.group, new.verdict, new.evaluation) for new in after if new.group]
            target.write(writing.put, entries, durable=False)
    return outcome


def _count(outcome: Outcome, old: Stored, new: Stored, algorithm: Any) -> None:
    before, after = kept(old), kept(new)
    outcome.groups += 1
    outcome.records += len(old.generated)
    outcome.trainable_before += bool(before)
    outcome.trainable_after += bool(after)
    reasons = new.verdict.dropped_by if new.verdict else ()
    outcome.reasons.update(str(reasons[position]) for position in before.keys() - after.keys())
    for change, position, detail in _changes(old.row["id"], before, after, algorithm):
        outcome.counts[change] += 1
        if outcome.counts[change] <= EXAMPLES:
            record = old.generated[position]
            name = record.episode_id or f"{old.row['id']}/{position}"
            outcome.examples[change].append(f"{name}{detail}: {record.response[:60]!r}")


def _changes(
    group_id: str, before: dict[int, Experience], after: dict[int, Experience], algorithm: Any
) -> Iterator[tuple[str, int, str]]:
    yield from ((DROPPED, position, "") for position in before if position not in after)
    yield from ((RESTORED, position, "") for position in after if position not in before)
    earlier, later = (_advantages(group_id, records, algorithm) for records in (before, after))
    for position in sorted(before.keys() & after.keys()):
        old, new = before[position], after[position]
        if (old.action_mask > new.action_mask).any():
            yield MASKED, position, ""
        if (old.action_mask < new.action_mask).any():
            yield UNMASKED, position, ""
        if not same_reward(old.reward, new.reward):
            yield RESCORED, position, f", {_number(old.reward)} to {_number(new.reward)}"
        was, now = earlier[position], later[position]
        if np.sign(was) != np.sign(now):
            yield FLIPPED if was and now else ZEROED, position, f", {was:+.3f} to {now:+.3f}"


def _advantages(group_id: str, records: dict[int, Experience], algorithm: Any) -> dict[int, float]:
    """As `training_log` has them: per-token advantages by their mean."""
    if algorithm is None:
        return dict.fromkeys(records, 0.0)
    own = algorithm.advantages(Group(id=group_id, experiences=list(records.values()))) if records else ()
    means = (float(np.mean(advantage)) if np.size(advantage) else 0.0 for advantage in own)
    return {position: mean if abs(mean) > ZERO else 0.0 for position, mean in zip(records, means, strict=True)}


def _number(reward: float | None) -> str:
    return "not judged" if reward is None else f"{reward:.4g}"
