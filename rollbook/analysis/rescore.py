"""`rollbook apply`: runs another reward or other operators on stored groups, and counts what would change."""

import asyncio
import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rollbook.analysis.copy_tasks import copy_tasks
from rollbook.buffer import effects, operator_state, read, write
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.storages import SqliteStorage
from rollbook.buffer.storages.base import Storage
from rollbook.data.stored_tasks import StoredTasks
from rollbook.errors import RollbookError, describe_failure
from rollbook.experience import Experience, Group, Task, episode_positions
from rollbook.operators.operator import Job, Tokenize, task_from_record
from rollbook.operators.pipeline import Filtered, Pipeline
from rollbook.operators.tracking import failure_reason
from rollbook.trainer.algorithms.base import Algorithm
from rollbook.utils.rounding import same_reward

MAX_EXAMPLES = 3  # of each kind of change
ZERO_ADVANTAGE = 1e-9  # A smaller advantage is rounding error, and has no sign.
DROPPED, RESTORED, MASKED, UNMASKED, RESCORED = "dropped", "no longer dropped", "masked", "unmasked", "rescored"
FLIPPED, ZEROED = "advantages change sign", "advantages change to or from zero"
ADDED = "added by operators"

# Takes a task and its episodes, and returns the episodes with new rewards.
ScoreEpisodes = Callable[[Task, list[list[Experience]]], Awaitable[list[list[Experience]]]]


@dataclass(frozen=True)
class Rescored:
    stored: StoredGroup  # It has the new rewards and filter result. Its row of the `groups` table is unchanged.
    added: Sequence[effects.AddedExample] = ()


@dataclass(frozen=True)
class GroupRescorer:
    """Scores and filters stored groups again, as an explorer with other settings would have."""

    pipeline: Pipeline
    score: ScoreEpisodes | None = None  # None keeps the stored rewards.
    tasks: Mapping[str, Task] | None = None  # By id. With None, a reward sees only a task's id and its stored prompt.
    stored_tasks: StoredTasks | None = None  # Operators get their tasks from here, unless there are `tasks`.
    tokenize: Tokenize | None = None

    async def rescore(
        self,
        page: Sequence[StoredGroup],
        is_selected: Callable[[StoredGroup], bool],
        source: Storage,
        target: Storage | None,
    ) -> dict[int, Rescored]:
        """Score and filter the selected groups of a page of `source`, and return them by their keys.

        The operators' state is rebuilt in `target`, one group after another, so that each group sees only the writes
        of earlier ones. A group that is not filtered again, such as a pruned one, contributes its stored writes.
        """
        selected = [stored for stored in page if is_selected(stored)]
        groups = await asyncio.gather(*map(self._with_new_rewards, selected))
        rescored = {old.group_pk: Rescored(replace(old, group=new)) for old, new in zip(selected, groups, strict=True)}

        def needs_operators(stored: StoredGroup) -> bool:
            stays_failed = stored.row["dropped_by"] == "failed" and not self.score
            return stored.group_pk in rescored and not (stored.evaluation or stored.written or stays_failed)

        for is_filtered, consecutive in itertools.groupby(page, key=needs_operators):
            if is_filtered:
                rescored |= await self._filter([rescored[stored.group_pk].stored for stored in consecutive], target)
            elif target:
                updates = source.read(operator_state.writes_of, [stored.row["id"] for stored in consecutive])
                target.write(operator_state.commit_all, updates, durable=False)
        return rescored

    async def _filter(self, page: Sequence[StoredGroup], target: Storage | None) -> dict[int, Rescored]:
        async def commit(results: list[Filtered]) -> dict[int, Rescored]:
            updates = [filtered.effects.state for filtered in results if filtered.effects.state]
            if target and updates:
                target.write(operator_state.commit_all, updates, durable=False)
            return {
                stored.group_pk: Rescored(replace(stored, filter_result=filtered.result), filtered.effects.added)
                for stored, filtered in zip(page, results, strict=True)
            }

        jobs = [Job(stored.group, self._task_for_operators(stored.group)) for stored in page if stored.group]
        return await self.pipeline.filter(jobs, commit, target, self.tokenize)

    def _task_for_operators(self, group: Group) -> Task | None:
        if not self.pipeline.declares("task"):
            return None
        if self.tasks is not None:
            return self.tasks.get(group.experiences[0].task_id or "")
        return self.stored_tasks.task_of(group) if self.stored_tasks else None

    async def _with_new_rewards(self, stored: StoredGroup) -> Group:
        """Score a group's finished episodes. As in a run, a reward never sees a truncated or failed one."""
        group = stored.group
        assert group
        if not self.score or stored.written:
            return group
        records = list(group.experiences)
        episodes_by_task = defaultdict(list)
        for positions in episode_positions(records):
            if not failure_reason([records[position] for position in positions]):
                first = records[positions[0]]
                episodes_by_task[first.task_id, None if self.tasks else first.prompt].append(positions)
        for episodes in episodes_by_task.values():
            task = self._task_of(group, records[episodes[0][0]])
            try:
                scored = await self.score(task, [[records[position] for position in episode] for episode in episodes])
            except Exception as error:
                raise RollbookError(f"The reward failed on group {group.id}: {describe_failure(error)}") from error
            for position, record in zip(itertools.chain(*episodes), itertools.chain(*scored), strict=True):
                records[position] = record
        return replace(group, experiences=records)

    def _task_of(self, group: Group, record: Experience) -> Task:
        if self.tasks is None:
            return task_from_record(record)
        if record.task_id is None or record.task_id not in self.tasks:
            raise RollbookError(
                f"Group {group.id} belongs to the task {record.task_id}, which no dataset of the run has."
            )
        return self.tasks[record.task_id]


@dataclass
class RescoreReport:
    """What rescoring changes among the training records."""

    counts: dict[str, int]  # records, by kind of change
    groups: int = 0
    records: int = 0
    trainable_before: int = 0  # groups
    trainable_after: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # newly dropped records, by `dropped_by`
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by kind of change

    def add(self, old: StoredGroup, rescored: Rescored, algorithm: Algorithm | None) -> None:
        new = rescored.stored
        before, after = trainable_records(old), trainable_records(new)
        self.groups += 1
        self.records += len(old.generated)
        self.trainable_before += bool(before)
        self.trainable_after += bool(after)
        reasons = new.filter_result.dropped_by if new.filter_result else ()
        self.reasons.update(str(reasons[position]) for position in before.keys() - after.keys())
        for change, position, detail in _changes(old.row["id"], before, after, algorithm):
            self.counts[change] += 1
            if self.counts[change] <= MAX_EXAMPLES:
                record = old.generated[position]
                name = record.episode_id or f"{old.row['id']}/{position}"
                self.examples[change].append(f"{name}{detail}: {record.response[:60]!r}")
        for record in (record for example in rescored.added for record in example.records):
            self.counts[ADDED] += 1
            if self.counts[ADDED] <= MAX_EXAMPLES:
                self.examples[ADDED].append(f"from {old.row['id']}: {record.response[:60]!r}")


async def rescore_buffer(
    source: Storage, rescorer: GroupRescorer, algorithm: Algorithm, target: Storage | None
) -> RescoreReport:
    """Rescore every stored group except the written examples. A `target` buffer gets the results as unused groups."""
    has_advantages = not (algorithm.needs_values or hasattr(algorithm, "teacher"))  # Those would need a model.
    changes = [DROPPED, RESTORED, MASKED, UNMASKED, RESCORED, *([FLIPPED, ZEROED] if has_advantages else [])]
    report = RescoreReport(dict.fromkeys(changes + [ADDED] * rescorer.pipeline.declares("add_group"), 0))

    def is_selected(stored: StoredGroup) -> bool:
        return bool(stored.group) and not stored.written and (target is not None or not stored.evaluation)

    needs_scratch = not target and rescorer.pipeline.declares("state")
    with _scratch_buffer() if needs_scratch else nullcontext(target) as state_storage:
        for page in read.pages(source):
            rescored = await rescorer.rescore(page, is_selected, source, state_storage)
            for old in page:
                if old.group_pk in rescored and not old.evaluation:
                    report.add(old, rescored[old.group_pk], algorithm if has_advantages else None)
            if target:
                target.write(effects.store, [_as_entry(new) for new in rescored.values()], durable=False)
    if target:
        copy_tasks(source, target, rescorer.tasks or {})
    return report


@contextmanager
def _scratch_buffer() -> Iterator[Storage]:
    """Open a buffer for the operators' state during a dry run. It is on disk, because the state may be large."""
    with tempfile.TemporaryDirectory() as folder, closing(SqliteStorage(Path(folder, "state.db"))) as storage:
        yield storage


def _as_entry(rescored: Rescored) -> effects.Entry:
    stored = rescored.stored
    assert stored.group
    insert = write.GroupInsert(
        stored.group,
        stored.filter_result,
        stored.evaluation,
        source=stored.row["source"],
        explorer=stored.row["explorer"],
    )
    return effects.Entry(insert, effects.Effects(added=rescored.added))


def trainable_records(stored: StoredGroup) -> dict[int, Experience]:
    """Return the records of a group that operators did not drop, as the trainer reads them, by position."""
    reasons = stored.filter_result.dropped_by if stored.filter_result else [None] * len(stored.generated)
    return {position: record for position, record in enumerate(stored.filtered) if not reasons[position]}


def _changes(
    group_id: str, before: dict[int, Experience], after: dict[int, Experience], algorithm: Algorithm | None
) -> Iterator[tuple[str, int, str]]:
    """Yield each change to a group as its kind, the record's position and a detail for the report."""
    yield from ((DROPPED, position, "") for position in before if position not in after)
    yield from ((RESTORED, position, "") for position in after if position not in before)
    old_advantages = _mean_advantages(group_id, before, algorithm)
    new_advantages = _mean_advantages(group_id, after, algorithm)
    for position in sorted(before.keys() & after.keys()):
        old, new = before[position], after[position]
        if (old.action_mask > new.action_mask).any():
            yield MASKED, position, ""
        if (old.action_mask < new.action_mask).any():
            yield UNMASKED, position, ""
        if not same_reward(old.reward, new.reward):
            yield RESCORED, position, f", {_format_reward(old.reward)} to {_format_reward(new.reward)}"
        old_advantage, new_advantage = old_advantages[position], new_advantages[position]
        if np.sign(old_advantage) != np.sign(new_advantage):
            change = FLIPPED if old_advantage and new_advantage else ZEROED
            yield change, position, f", {old_advantage:+.3f} to {new_advantage:+.3f}"


def _mean_advantages(group_id: str, records: dict[int, Experience], algorithm: Algorithm | None) -> dict[int, float]:
    """Return one advantage per record, by position. Per-token advantages are averaged, as in `training_log`."""
    if algorithm is None or not records:
        return dict.fromkeys(records, 0.0)
    advantages = algorithm.advantages(Group(id=group_id, experiences=list(records.values())))
    means = (float(np.mean(advantage)) if np.size(advantage) else 0.0 for advantage in advantages)
    return {
        position: mean if abs(mean) > ZERO_ADVANTAGE else 0.0 for position, mean in zip(records, means, strict=True)
    }


def _format_reward(reward: float | None) -> str:
    return "no reward" if reward is None else f"{reward:.4g}"
