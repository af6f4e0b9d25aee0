"""`rollbook replay`: copy a run's buffer and log as they would stand with a change, for a trainer to resume from."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollbook.analysis.rescore import GroupRescorer, trainable_records
from rollbook.buffer import read, write
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.schema import DROPPED, OLDEST_CHECKPOINT, READY, UNFILTERED
from rollbook.buffer.storages.base import Storage
from rollbook.coordinator import run_state, step_log
from rollbook.coordinator.batches import STALE
from rollbook.coordinator.step_log import LogSummary, Row, Steps
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS, episode_positions

log = logging.getLogger(__name__)

EXCLUDED = "excluded"
STEPS_AT_ONCE = 50

_NOT_COPIED = (run_state.PUBLISHED, run_state.FINISHED, run_state.HALTED, run_state.PLAN, run_state.RUN_DIR)


@dataclass(frozen=True)
class ReplayChange:
    settings: dict[str, dict[str, Any]]  # what the new run is tied to, by role
    reviser: GroupRescorer
    revise_all: bool  # the operators or the reward are to run again
    rescored: bool
    exclude: str | None


class ReplayPlanner:
    """The original run's weights hold for the new one as far as the step `valid`, which only ever falls."""

    def __init__(self, source: Storage, change: ReplayChange, through: int, checkpoints: Sequence[int]) -> None:
        self._source, self._change, self._checkpoints = source, change, checkpoints
        self._state = source.read(step_log.read_state)
        self.outline: LogSummary = source.read(step_log.summarize_log, through)
        if not self.outline.step:
            raise RollbookError(f"{source.name} has no trained step to replay.")
        if change.exclude:
            source.check_condition(change.exclude)
        unseen = change.revise_all and self.outline.pruned  # what they would make of pruned groups cannot be known
        self.valid = 0 if self._differs("trainer") or unseen else self.outline.step
        self._same_scoring = not (self._differs("explorer") or change.rescored)
        self.excluded = self.skipped = 0  # records, and steps
        self._seqs: dict[int, int] = {}  # from the source's to the target's
        self._positions: dict[int, list[int]] = {}  # what is left of each group that changed
        self._attempts: dict[int, int | None] = {}  # by task number: its next attempt, or None if it is done
        self._examples = 0  # expert ones that were copied
        self._evaluated: int | None = None
        self._check_log_suffices()

    @property
    def start(self) -> int:
        """The step of the last checkpoint that is valid, or 0 for the base model."""
        return max((step for step in self._checkpoints if step <= self.valid), default=0)

    async def copy_to(self, target: Storage) -> None:
        matches = dict(read.matching_records(self._source, self._change.exclude)) if self._change.exclude else {}
        if self._change.exclude and self.outline.pruned:
            unsearched = f"Retention has pruned steps 1 to {self.outline.pruned}, so --exclude cannot search them"
            if not matches:
                raise RollbookError(f"{unsearched}, and it matches no record that is left.")
            log.warning("%s. What they trained on stays in the weights.", unsearched)
        for page in read.pages(self._source):
            await self._copy_groups(page, matches, target)
        for first in range(0, self.outline.step + 1, STEPS_AT_ONCE):
            steps = self._source.read(step_log.read_steps, first, min(first + STEPS_AT_ONCE - 1, self.outline.step))
            target.write(step_log.put_steps, self._changed_steps(steps), durable=False)
        if self.skipped == self.outline.step:
            raise RollbookError("The change leaves no step with anything to train on.")
        after = ""
        while failures := self._source.read(step_log.read_failures, after):
            target.write(step_log.put_failures, failures, durable=False)
            after = failures[-1]["episode_id"]
        self._copy_state(target)

    async def _copy_groups(self, page: list[StoredGroup], matches: dict[int, set[int]], target: Storage) -> None:
        reviser = self._change.reviser
        due = [stored for stored in page if self._can_train(stored) and self._needs_verdict(stored)]
        revised = {stored.seq: stored for stored in await reviser.revise(due)}
        copies: dict[int, tuple[Row, write.GroupInsert | None]] = {}
        for old in page:
            new = revised.get(old.seq, old)
            if self._can_train(old):
                new = self._without(new, matches.get(old.seq, set()))
                self._compare(old, new)
            if self._belongs(old):
                entry = write.GroupInsert(new.group, new.verdict, new.evaluation) if new.group else None
                copies[old.seq] = self._row(new), entry
                self._note(old)
        seqs = target.write(step_log.put_groups, list(copies.values()), durable=False)
        self._seqs.update({seq: seqs[row["id"]] for seq, (row, _) in copies.items()})

    def _belongs(self, stored: StoredGroup) -> bool:
        """Not what came of weights that the new run never has: their tasks and evaluations are run again."""
        version = stored.row["policy_version"] or 0
        if stored.damage:
            usage = self.outline.usage.get(stored.seq)
            if usage and usage.kept:
                raise RollbookError(f"The log cannot be replayed: {stored.damage}.")
            return False
        if stored.expert:  # it was stored with the step that took it
            return bool(stored.row["last_used"] <= self.outline.clock)
        if stored.evaluation:  # it is stored after the groups that trained its version, so `valid` knows of them
            return self._same_scoring and version <= self.valid
        return stored.row["task_number"] is None or version <= self.outline.step

    def _can_train(self, stored: StoredGroup) -> bool:
        never = stored.evaluation or (stored.row["state"] == DROPPED and not stored.row["use_count"])
        return bool(stored.group) and not never and self._belongs(stored)

    def _needs_verdict(self, stored: StoredGroup) -> bool:
        """A trainer would screen a waiting group again, which would undo an exclusion."""
        outdated = not stored.row["use_count"] and stored.row["screened_by"] != self._change.reviser.pipeline.signature
        return self._change.revise_all or outdated or not stored.verdict

    def _without(self, stored: StoredGroup, positions: set[int]) -> StoredGroup:
        """An episode goes whole, since its reward would still train its other turns."""
        before = trainable_records(stored)
        matching = (own for own in episode_positions(stored.generated) if not positions.isdisjoint(own))
        if not stored.verdict or not (gone := {position for own in matching for position in own} & before.keys()):
            return stored
        self.excluded += len(gone)
        left = (record for position, record in before.items() if position not in gone)
        if self._change.reviser.pipeline.whole or not any(record.action_mask.any() for record in left):
            gone = set(before)
        reasons = [EXCLUDED if position in gone else own for position, own in enumerate(stored.verdict.dropped_by)]
        verdict = replace(stored.verdict, dropped_by=reasons, group_dropped_by=EXCLUDED if all(reasons) else None)
        return replace(stored, verdict=verdict)

    def _compare(self, old: StoredGroup, new: StoredGroup) -> None:
        usage = self.outline.usage.get(old.seq)
        if old.row["use_count"] and trainable_records(old) != trainable_records(new):
            self._positions[old.seq] = list(trainable_records(new))
            if self.outline.pruned and (not usage or usage.logged < old.row["use_count"]):
                self.valid = 0  # it trained a pruned step, and the log no longer says which
            elif usage and usage.first_step:
                self.valid = min(self.valid, usage.first_step - 1)
            self._check_log_suffices()

    def _row(self, stored: StoredGroup) -> Row:
        row: Row = stored.row | {"lease": None, "lease_until": None}
        clock, verdict = self.outline.clock, stored.verdict
        usage = self.outline.usage.get(row.pop("seq"))
        if row["use_count"] and row["last_used"] > clock:
            row["use_count"], row["last_used"] = (usage.kept, usage.last_ack) if usage else (0, 0)
        row["born"], row["last_used"] = min(row["born"], clock), min(row["last_used"], clock + 1)
        if verdict:
            row |= {"screened_by": verdict.signature, "priority": verdict.priority}
            if verdict.group_dropped_by and row["state"] != DROPPED:
                row |= {"state": DROPPED, "dropped_by": verdict.group_dropped_by, "use_count": 0, "last_used": clock}
            elif row["state"] == UNFILTERED:
                row["state"] = READY
        return row

    def _note(self, stored: StoredGroup) -> None:
        row = stored.row
        self._examples += stored.expert
        if stored.evaluation:
            self._evaluated = max(self._evaluated or 0, row["policy_version"] or 0)
        elif (number := row["task_number"]) is not None:
            self._attempts[number] = row["attempt"] + 1 if row["dropped_by"] == STALE else None

    def _changed_steps(self, steps: Steps) -> Steps:
        step_of = {ack["id"]: ack["step"] for ack in steps.acks}
        uses = list(self._uses(steps, step_of))
        changed = [step for step in step_of.values() if step > self.valid]
        skipped = set(changed) - {step_of[ack] for ack, _, _ in uses}
        self.skipped += len(skipped)
        marks = [(step_log.CHANGED, changed), (step_log.SKIPPED, skipped)]
        metrics = [{"step": step, "name": name, "value": 1.0} for name, marked in marks for step in marked]
        return Steps(steps.acks, uses, metrics + [row for row in steps.metrics if self._still_holds(row)])

    def _uses(self, steps: Steps, step_of: dict[int, int]) -> Iterator[tuple[int, int, float | None]]:
        for (ack, seq), own in itertools.groupby(steps.uses, key=lambda use: (use[0], use[1] // MAX_GROUP_RECORDS)):
            advantages = {record_id % MAX_GROUP_RECORDS: advantage for _, record_id, advantage in own}
            for position in self._positions.get(seq, advantages):
                advantage = advantages[position] if step_of[ack] <= self.valid else None
                yield ack, self._seqs[seq] * MAX_GROUP_RECORDS + position, advantage

    def _still_holds(self, metric: Row) -> bool:
        family, changed = metric["name"].partition("/")[0], metric["step"] > self.valid
        if family == "eval":
            return self._same_scoring and not changed
        return not changed or family not in ("train", "replay") or metric["name"] == "train/staleness"

    def _copy_state(self, target: Storage) -> None:
        values = {key: value for key, value in self._state.items() if key not in _NOT_COPIED}
        for role, settings in self._change.settings.items():
            values[f"{role}_settings"] = (values.get(f"{role}_settings") or {}) | settings
        handed_out = max(self._attempts, default=-1) + 1
        values |= {run_state.NEXT_TASK: handed_out, run_state.EVALUATED: self._evaluated, OLDEST_CHECKPOINT: self.start}
        if self._examples:
            values[run_state.NEXT_EXAMPLE] = self._examples
        attempts = ((number, self._attempts.get(number, 0)) for number in range(handed_out))
        target.write(step_log.put_state, values, {number: own for number, own in attempts if own is not None})

    def _differs(self, role: str) -> bool:
        before = self._state.get(f"{role}_settings") or {}
        return any(before.get(key, value) != value for key, value in self._change.settings[role].items())

    def _check_log_suffices(self) -> None:
        if self.start < self.outline.pruned:
            origin = f"the checkpoint of step {self.start}" if self.start else "the base model"
            raise RollbookError(
                f"This replay must start from {origin}, but retention has pruned steps 1 to {self.outline.pruned}. "
                "Only a run whose buffer.keep_steps covers them can be replayed with this change."
            )
