"""`rollbook replay`: copies a run's buffer and training log with a change applied, for a trainer to resume from.

A trainer that resumes from a checkpoint first retrains the later steps of the log, on exactly the logged groups. So a
replay needs no training loop of its own, only a copy of the run as it would stand with the change: excluded or rescored
records, or other settings. The source run's weights remain correct up to the *last valid step*, which is the step
before the first batch that changes. Later steps are copied without their advantages, their training metrics and their
evaluations, and are marked as changed. The trainer starts at the last checkpoint that is not after the last valid step.
"""

import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from rollbook.analysis.copy_tasks import copy_task_history, copy_tasks
from rollbook.analysis.rescore import GroupRescorer, trainable_records
from rollbook.buffer import read, write
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.schema import ADDED, DROPPED, OLDEST_CHECKPOINT, READY, UNFILTERED, Row
from rollbook.buffer.storages.base import Storage
from rollbook.coordinator import run_state, setting_changes, step_log
from rollbook.coordinator.flow_control import STALE
from rollbook.coordinator.outdated_groups import OUTDATED
from rollbook.coordinator.step_log import LoggedSteps, LogSummary
from rollbook.coordinator.task_history import Rewards
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS, episode_positions, episode_rewards

log = logging.getLogger(__name__)

EXCLUDED = "excluded"  # the `dropped_by` of a record that `--exclude` removes
STEPS_PER_TRANSACTION = 50

_STATE_NOT_COPIED = (
    run_state.PUBLISHED,
    run_state.FINISHED,
    run_state.HALTED,
    run_state.PLAN,
    run_state.RUN_DIR,
    run_state.SCHEDULED,
)


@dataclass(frozen=True)
class ReplayChange:
    settings: dict[str, dict[str, object]]  # the new run's stored settings, by role
    rescorer: GroupRescorer
    filters_again: bool  # whether the operators run again on every group, after the reward if that is new
    has_new_reward: bool
    exclude: str | None  # an SQL condition on `experiences`
    replaced_keys: Collection[str] = ()  # settings that changed during the source run, and now hold for every step


class ReplayPlanner:
    """Copies a run as far as `last_step`, and works out the last valid step while it copies."""

    def __init__(self, source: Storage, change: ReplayChange, last_step: int, checkpoint_steps: Sequence[int]) -> None:
        self._source, self._change, self._checkpoint_steps = source, change, checkpoint_steps
        self._source_state = source.read(step_log.read_state)
        self._history = source.read(setting_changes.history)
        self.log_summary: LogSummary = source.read(step_log.summarize_log, last_step)
        if not self.log_summary.step:
            raise RollbookError(f"{source.name} has no trained step to replay.")
        if change.exclude:
            source.check_condition(change.exclude)
        may_change_pruned_groups = change.filters_again and self.log_summary.last_pruned_step
        # The last valid step. It decreases as changed groups are found.
        self.last_valid_step = 0 if may_change_pruned_groups else self._last_step_with_same_settings()
        self.excluded_records = 0  # records that `--exclude` removed
        self.skipped_steps = 0  # steps that have nothing left to train on
        self._keeps_evaluations = not (self._explorer_settings_differ() or change.has_new_reward)
        self._target_pks: dict[int, int] = {}  # by source pk
        self._trainable_positions: dict[int, list[int]] = {}  # of each trained group that changed, by source pk
        self._next_attempts: dict[int, int | None] = {}  # by task number, with None for a task that is done
        self._new_rewards: dict[int, Rewards] = {}  # by task number, if the reward is new
        self._expert_groups = 0
        # An added group is stored after its parent, and follows its fate. These sets hold ids of groups.
        self._not_copied: set[str] = set()
        self._with_exclusions: set[str] = set()
        self._without_substitute: set[str] = set()  # dropped, with no added group in its place so far
        self._last_evaluated_version: int | None = None
        self._check_not_pruned()

    @property
    def start_step(self) -> int:
        """The step of the checkpoint that training starts from, or 0 for the base model."""
        return max((step for step in self._checkpoint_steps if step <= self.last_valid_step), default=0)

    async def copy_to(self, target: Storage) -> None:
        """Copy the groups first, because they determine the last valid step, and then the log and the run's state."""
        exclusions = self._find_exclusions()
        for page in read.pages(self._source):
            await self._copy_groups(page, exclusions, target)
        for first_step in range(0, self.log_summary.step + 1, STEPS_PER_TRANSACTION):
            last_step = min(first_step + STEPS_PER_TRANSACTION - 1, self.log_summary.step)
            steps = self._source.read(step_log.read_steps, first_step, last_step)
            target.write(step_log.put_steps, self._rewrite_steps(steps), durable=False)
        if self.skipped_steps == self.log_summary.step:
            raise RollbookError("The change leaves no step with anything to train on.")
        last_episode_id = ""
        while failures := self._source.read(step_log.read_failures, last_episode_id):
            target.write(step_log.put_failures, failures, durable=False)
            last_episode_id = failures[-1]["episode_id"]
        copy_tasks(self._source, target, self._change.rescorer.tasks or {})
        self._copy_state(target)

    def _find_exclusions(self) -> dict[int, set[int]]:
        """Return the positions of the records that match `--exclude`, by their group's pk."""
        if not self._change.exclude:
            return {}
        exclusions = dict(read.matching_records(self._source, self._change.exclude))
        if self.log_summary.last_pruned_step:
            warning = (
                f"Retention has pruned steps 1 to {self.log_summary.last_pruned_step}, so --exclude cannot search them"
            )
            if not exclusions:
                raise RollbookError(f"{warning}, and it matches no record that is left.")
            log.warning("%s. What they trained on stays in the weights.", warning)
        return exclusions

    async def _copy_groups(self, page: list[StoredGroup], exclusions: dict[int, set[int]], target: Storage) -> None:
        # Whether an evaluation is copied depends on the groups before it, so that is decided in the loop below.
        page = [stored for stored in page if stored.evaluation or self._should_copy(stored)]
        filtered = await self._change.rescorer.rescore(page, self._needs_filtering, self._source, target)
        copies: dict[int, tuple[Row, write.GroupInsert | None]] = {}
        for old in page:
            if old.evaluation and not self._should_copy(old):
                continue
            new = filtered[old.group_pk].stored if old.group_pk in filtered else old
            if old.group_pk in exclusions:
                self._with_exclusions.add(old.row["id"])
            if _can_train(old):
                positions = set(range(len(old.generated))) if self._lost_its_origin(old) else None
                new = self._exclude_episodes(new, positions or exclusions.get(old.group_pk, set()))
                self._invalidate_if_changed(old, new)
            insert = write.GroupInsert(new.group, new.filter_result, new.evaluation) if new.group else None
            copies[old.group_pk] = self._target_row(new) | self._state_of_added(old, new), insert
            self._track_progress(old)
            if self._change.has_new_reward and old.row["task_number"] is not None:
                self._new_rewards[old.row["task_number"]] = episode_rewards(new.generated)
        pks_by_id = target.write(step_log.put_groups, list(copies.values()), durable=False)
        self._target_pks.update({source_pk: pks_by_id[row["id"]] for source_pk, (row, _) in copies.items()})

    def _should_copy(self, stored: StoredGroup) -> bool:
        """Return whether a group belongs in the new run. A rollout or evaluation that does not is generated again."""
        if stored.corruption:
            usage = self.log_summary.usage.get(stored.group_pk)
            if usage and usage.kept_uses:
                raise RollbookError(f"The log cannot be replayed: {stored.corruption}.")
            return False
        if stored.expert:  # An expert example is stored by the step that trains on it.
            return bool(stored.row["last_used"] <= self.log_summary.last_ack)
        if stored.evaluation:  # It comes after the groups that trained its version, so any change to them is known.
            return self._keeps_evaluations and (stored.row["policy_version"] or 0) <= self.last_valid_step
        is_too_new = (
            stored.row["task_number"] is not None and (stored.row["policy_version"] or 0) > self.log_summary.step
        )
        if is_too_new:
            self._not_copied.add(stored.row["id"])
        return not is_too_new and stored.row["parent_id"] not in self._not_copied

    def _lost_its_origin(self, stored: StoredGroup) -> bool:
        """Return whether a group was added from excluded records, or by an operator that is no longer listed."""
        if stored.row["added_by"] is None:
            return False
        names = [operator.name for operator in self._change.rescorer.pipeline.operators]
        is_unlisted = self._change.filters_again and stored.row["added_by"] not in names
        return is_unlisted or stored.row["parent_id"] in self._with_exclusions

    def _state_of_added(self, old: StoredGroup, new: StoredGroup) -> Row:
        """Return the state that an added group had before its use, if only steps that are not replayed used it."""
        if old.filter_result and old.filter_result.group_dropped_by:
            self._without_substitute.add(old.row["id"])
        if old.row["parent_id"] is None or not _can_train(old):
            return {}
        is_substitute = old.row["parent_id"] in self._without_substitute
        self._without_substitute.discard(old.row["parent_id"])
        row = self._target_row(new)
        return {} if row["use_count"] or row["state"] == DROPPED else {"state": READY if is_substitute else ADDED}

    def _needs_filtering(self, stored: StoredGroup) -> bool:
        """Return whether to run the operators on a group now.

        That includes an unused group that other operators filtered. Otherwise the trainer would filter it again later,
        which would undo an exclusion.
        """
        if not _can_train(stored) or stored.written:
            return False
        has_other_operators = stored.row["screened_by"] != self._change.rescorer.pipeline.signature
        return (
            self._change.filters_again
            or not stored.filter_result
            or (has_other_operators and not stored.row["use_count"])
        )

    def _exclude_episodes(self, stored: StoredGroup, matching_positions: set[int]) -> StoredGroup:
        """Drop every episode that has a matching record, because its reward would otherwise train its other turns."""
        trainable = trainable_records(stored)
        to_drop: set[int] = set()
        for positions in episode_positions(stored.generated):
            if not matching_positions.isdisjoint(positions):
                to_drop.update(trainable.keys() & positions)
        if not stored.filter_result or not to_drop:
            return stored
        self.excluded_records += len(to_drop)
        remaining = (record for position, record in trainable.items() if position not in to_drop)
        if self._change.rescorer.pipeline.all_or_nothing or not any(record.action_mask.any() for record in remaining):
            to_drop = set(trainable)
        reasons = list(stored.filter_result.dropped_by)
        for position in to_drop:
            reasons[position] = EXCLUDED
        result = replace(stored.filter_result, dropped_by=reasons, group_dropped_by=EXCLUDED if all(reasons) else None)
        return replace(stored, filter_result=result)

    def _invalidate_if_changed(self, old: StoredGroup, new: StoredGroup) -> None:
        """If a group that was trained on has changed, move the last valid step to before its first use."""
        if not old.row["use_count"] or trainable_records(old) == trainable_records(new):
            return
        self._trainable_positions[old.group_pk] = list(trainable_records(new))
        usage = self.log_summary.usage.get(old.group_pk)
        if self.log_summary.last_pruned_step and (not usage or usage.total_uses < old.row["use_count"]):
            self.last_valid_step = 0  # A pruned step used the group, and the log no longer says which.
        elif usage and usage.first_step:
            self.last_valid_step = min(self.last_valid_step, usage.first_step - 1)
        self._check_not_pruned()

    def _target_row(self, stored: StoredGroup) -> Row:
        """Return a group's row in `groups` as it stood after the last replayed step, with its new filter result."""
        row: Row = stored.row | {"lease": None, "lease_until": None}
        last_ack = self.log_summary.last_ack
        usage = self.log_summary.usage.get(row.pop("seq"))
        if row["use_count"] and row["last_used"] > last_ack:
            row["use_count"], row["last_used"] = (usage.kept_uses, usage.last_ack) if usage else (0, 0)
        row["born"] = min(row["born"], last_ack)
        row["last_used"] = min(row["last_used"], last_ack + 1)
        if result := stored.filter_result:
            row |= {"screened_by": result.signature, "priority": result.priority}
            if result.group_dropped_by and row["state"] != DROPPED:
                row |= {"state": DROPPED, "dropped_by": result.group_dropped_by, "use_count": 0, "last_used": last_ack}
            elif row["state"] == UNFILTERED:
                row["state"] = READY
        return row

    def _track_progress(self, stored: StoredGroup) -> None:
        """Note which task, evaluation or expert example a copied group completes, for `_copy_state`."""
        row = stored.row
        self._expert_groups += stored.expert
        if stored.evaluation:
            self._last_evaluated_version = max(self._last_evaluated_version or 0, row["policy_version"] or 0)
        elif row["task_number"] is not None:
            is_rerun = row["dropped_by"] in (STALE, OUTDATED) and not row["use_count"]
            self._next_attempts[row["task_number"]] = row["attempt"] + 1 if is_rerun else None

    def _rewrite_steps(self, steps: LoggedSteps) -> LoggedSteps:
        """Rewrite these logged steps for the new run.

        Each step after `last_valid_step` gets the metric `replay/changed`, and `replay/skipped` if no record is left.
        """
        step_of_ack = {ack["id"]: ack["step"] for ack in steps.acks}
        uses = list(self._rewrite_uses(steps, step_of_ack))
        changed = [step for step in step_of_ack.values() if step > self.last_valid_step]
        skipped = set(changed) - {step_of_ack[ack] for ack, _, _ in uses}
        self.skipped_steps += len(skipped)
        metrics = [{"step": step, "name": step_log.CHANGED, "value": 1.0} for step in changed]
        metrics += [{"step": step, "name": step_log.SKIPPED, "value": 1.0} for step in skipped]
        metrics += filter(self._metric_still_holds, steps.metrics)
        return LoggedSteps(steps.acks, uses, metrics)

    def _rewrite_uses(self, steps: LoggedSteps, step_of_ack: dict[int, int]) -> Iterator[tuple[int, int, float | None]]:
        """Yield the ack, the new record id and the advantage of each use. A changed step has no advantages yet."""
        by_group = itertools.groupby(steps.uses, key=lambda use: (use[0], use[1] // MAX_GROUP_RECORDS))
        for (ack, group_pk), uses in by_group:
            advantages = {record_id % MAX_GROUP_RECORDS: advantage for _, record_id, advantage in uses}
            for position in self._trainable_positions.get(group_pk, advantages):
                advantage = advantages[position] if step_of_ack[ack] <= self.last_valid_step else None
                yield ack, self._target_pks[group_pk] * MAX_GROUP_RECORDS + position, advantage

    def _metric_still_holds(self, metric: Row) -> bool:
        prefix = metric["name"].partition("/")[0]
        is_valid_step: bool = metric["step"] <= self.last_valid_step
        if prefix == "eval":
            return self._keeps_evaluations and is_valid_step
        return is_valid_step or prefix not in ("train", "replay") or metric["name"] == "train/staleness"

    def _copy_state(self, target: Storage) -> None:
        """Copy the run's state, so that the new run continues with the tasks whose groups were not copied."""
        state = {key: value for key, value in self._source_state.items() if key not in _STATE_NOT_COPIED}
        for role, settings in self._change.settings.items():
            state[f"{role}_settings"] = (state.get(f"{role}_settings") or {}) | settings
        next_task = max(self._next_attempts, default=-1) + 1
        state[run_state.NEXT_TASK] = next_task
        state[run_state.EVALUATED] = self._last_evaluated_version
        state[OLDEST_CHECKPOINT] = self.start_step
        if self._expert_groups:
            state[run_state.NEXT_EXAMPLE] = self._expert_groups
        attempts = ((number, self._next_attempts.get(number, 0)) for number in range(next_task))
        unfinished_tasks = {number: attempt for number, attempt in attempts if attempt is not None}
        target.write(step_log.put_state, state, unfinished_tasks)
        kept_changes = [  # A change after the last replayed step takes effect when the new run continues.
            change._replace(step=min(change.step, self.log_summary.step + 1))
            for change in self._history.changes
            if change.key not in self._change.replaced_keys
        ]
        target.write(setting_changes.record, kept_changes)
        copy_task_history(self._source, target, next_task, self.log_summary.step, self._new_rewards)

    def _last_step_with_same_settings(self) -> int:
        """Return the last step up to which the new run's trainer has the settings that the source run's had."""
        for step in self._history.first_steps():
            logged = self._history.at(step)
            before = {**self._history.current, **{key: logged.get(key) for key in self._change.replaced_keys}}
            if setting_changes.differing_keys(before, self._change.settings["trainer"]):
                return min(step - 1, self.log_summary.step)
        return self.log_summary.step

    def _explorer_settings_differ(self) -> bool:
        before = self._source_state.get("explorer_settings") or {}
        return bool(setting_changes.differing_keys(before, self._change.settings["explorer"]))

    def _check_not_pruned(self) -> None:
        if self.start_step < self.log_summary.last_pruned_step:
            origin = f"the checkpoint of step {self.start_step}" if self.start_step else "the base model"
            raise RollbookError(
                f"This replay must start from {origin}, but retention has pruned steps 1 to "
                f"{self.log_summary.last_pruned_step}. This change needs a run whose buffer.keep_steps covers them."
            )


def _can_train(stored: StoredGroup) -> bool:
    """Return whether a group has been trained on or may still be. A group that the source run dropped stays dropped."""
    was_dropped_unused = stored.row["state"] == DROPPED and not stored.row["use_count"]
    return bool(stored.group) and not stored.evaluation and not was_dropped_unused
