"""Judge and screen stored groups again, as an explorer with other settings would have. Nothing is generated."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from rollbook import plugins
from rollbook.buffer.browsing import Stored
from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group, episodes
from rollbook.operators.pipeline import Pipeline, ending
from rollbook.task import Task

Judge = Callable[[Task, list[list[Experience]]], Awaitable[list[list[Experience]]]]  # episodes in, and out with rewards


class Reviser:
    def __init__(self, pipeline: Pipeline, judge: Judge | None = None, tasks: Mapping[str, Task] | None = None) -> None:
        """Without `judge`, rewards stay. Without `tasks`, a judge sees only a task's id and stored prompt."""
        self.pipeline, self._judge, self._tasks = pipeline, judge, tasks

    async def revise(self, page: Sequence[Stored]) -> list[Stored]:
        """The same groups, with new rewards and verdicts. Their rows stay as they were."""
        groups = await asyncio.gather(*map(self._rescore, page))
        revised = []
        for stored, group in zip(page, groups, strict=True):
            settled = stored.evaluation or stored.expert or (stored.row["dropped_by"] == "failed" and not self._judge)
            verdict = stored.verdict if settled else await self.pipeline.screen(group)
            revised.append(replace(stored, group=group, verdict=verdict))
        return revised

    async def _rescore(self, stored: Stored) -> Group:
        """A reward never sees an episode that did not finish."""
        group = stored.group
        assert group
        if not self._judge or stored.expert:
            return group
        records = list(group.experiences)
        by_task = defaultdict(list)
        for positions in episodes(records):
            if not ending([records[position] for position in positions]):
                first = records[positions[0]]
                by_task[first.task_id, None if self._tasks else first.prompt].append(positions)
        for members in by_task.values():
            task = self._task(group, records[members[0][0]])
            try:
                judged = await self._judge(task, [[records[position] for position in own] for own in members])
            except Exception as error:
                cause = plugins.describe_failure(error)
                raise RollbookError(f"The reward failed on group {group.id}: {cause}") from error
            for position, record in zip(chain(*members), chain(*judged), strict=True):
                records[position] = record
        return replace(group, experiences=records)

    def _task(self, group: Group, first: Experience) -> Task:
        if self._tasks is None:
            return Task(id=first.task_id or "", prompt=first.prompt)
        if first.task_id is None or first.task_id not in self._tasks:
            raise RollbookError(
                f"Group {group.id} is of the task {first.task_id}, which is in none of the run's sets of tasks."
            )
        return self._tasks[first.task_id]


def kept(stored: Stored) -> dict[int, Experience]:
    """What a trainer reads of a group, by position."""
    reasons = stored.verdict.dropped_by if stored.verdict else [None] * len(stored.generated)
    return {position: record for position, record in enumerate(stored.judged) if not reasons[position]}
