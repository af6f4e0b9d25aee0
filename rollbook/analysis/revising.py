"""Judge and screen stored groups again, as an explorer with other settings would have. Nothing is generated."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollbook import plugins
from rollbook.buffer.browsing import Stored
from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group, episodes
from rollbook.operators.pipeline import Pipeline, ending
from rollbook.task import Task

Judge = Callable[[str, Task], Awaitable[tuple[float | None, dict[str, Any]]]]  # a reward, and what it adds to `info`

_OF_THE_OLD_REWARD = ("rewards", "error")


class Reviser:
    def __init__(self, pipeline: Pipeline, judge: Judge | None = None, tasks: Mapping[str, Task] | None = None) -> None:
        """Without `judge`, rewards stay. Without `tasks`, a judge sees only a task's id and stored prompt."""
        self.pipeline, self._judge, self._tasks = pipeline, judge, tasks

    async def revise(self, page: Sequence[Stored]) -> list[Stored]:
        """The same groups, with new rewards and verdicts. Their rows stay as they were."""
        groups = [stored.group for stored in page if stored.group]
        if self._judge:
            groups = await asyncio.gather(*map(self._rescore, groups))
        revised = []
        for stored, group in zip(page, groups, strict=True):
            settled = stored.evaluation or (stored.row["dropped_by"] == "failed" and not self._judge)
            verdict = stored.verdict if settled else await self.pipeline.screen(group)
            revised.append(replace(stored, group=group, verdict=verdict))
        return revised

    async def _rescore(self, group: Group) -> Group:
        members = episodes(group.experiences)
        scored = await asyncio.gather(*(self._episode(group, [group.experiences[p] for p in own]) for own in members))
        placed = {
            p: record for own, new in zip(members, scored, strict=True) for p, record in zip(own, new, strict=True)
        }
        return replace(group, experiences=[placed[position] for position in sorted(placed)])

    async def _episode(self, group: Group, records: list[Experience]) -> list[Experience]:
        if ending(records):  # a reward never sees an episode that did not finish
            return records
        assert self._judge
        task = self._task(group, records[0])
        try:
            reward, parts = await self._judge(records[-1].response, task)
        except Exception as error:
            raise RollbookError(f"The reward failed on group {group.id}: {plugins.describe_failure(error)}") from error
        kept = ({key: value for key, value in each.info.items() if key not in _OF_THE_OLD_REWARD} for each in records)
        return [record.replace(reward=reward, info=info | parts) for record, info in zip(records, kept, strict=True)]

    def _task(self, group: Group, first: Experience) -> Task:
        if self._tasks is None:
            return Task(id=first.task_id or "", prompt=first.prompt)
        if first.task_id is None or first.task_id not in self._tasks:
            raise RollbookError(
                f"Group {group.id} is of the task {first.task_id}, which is in neither tasks.path nor tasks.eval_path."
            )
        return self._tasks[first.task_id]


def kept(stored: Stored) -> dict[int, Experience]:
    """What a trainer reads of a group, by position."""
    reasons = stored.verdict.dropped_by if stored.verdict else [None] * len(stored.generated)
    return {position: record for position, record in enumerate(stored.judged) if not reasons[position]}
