"""Decide which task each task number stands for: the next one in order, or the one that `tasks.sampler` prefers.

A sampler's draw is stored before its rollouts start, and a rerun or a resume reads it back. A draw that a kill
interrupts comes out the same again, because it depends only on the seed, its number and the results of older weights.
"""

import asyncio
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbook import plugins
from rollbook.config import Config
from rollbook.coordinator import task_history
from rollbook.coordinator.task_history import TaskRow, Visit
from rollbook.coordinator.workers import Worker
from rollbook.data.curriculum import History, fill_missing, mean_reward
from rollbook.data.dataset import column_value
from rollbook.data.task_sampler import TaskSampler
from rollbook.errors import describe_failure
from rollbook.experience import Task, episode_rewards, source_of
from rollbook.explorer.rollout import Rollout


@dataclass(frozen=True)
class Draw:
    number: int
    task: Task
    group_id: str
    policy_version: int
    cohort: str | None = None

    def visit(self, rollout: Rollout) -> Visit:
        """Return this draw with the rewards of its episodes as they were scored, before any operator."""
        records = rollout.group.experiences if rollout.group else []
        rewards = episode_rewards(records)
        recorded = {record.episode_id for record in records}  # An episode may fail before its first response.
        rewards += [None for failure in rollout.failures if failure.episode_id not in recorded]
        task_row = TaskRow.of(self.task, "train")
        return Visit(self.number, task_row, self.policy_version, self.cohort, rewards, mean_reward(rewards))


class TaskDrawer:
    def __init__(self, config: Config, worker: Worker, tasks: TaskSampler) -> None:
        self._config, self._worker, self._tasks = config, worker, tasks
        spec = config.tasks.sampler
        self._sampler = None if spec is None else plugins.build("sampler", spec)
        self._cohort_column: str | None = getattr(self._sampler, "by", None)

    async def draw(self, numbers: Sequence[int], version: int) -> list[Draw]:
        """Return the tasks of these numbers, for an explorer that has loaded `version`."""
        if self._sampler is None or not numbers:
            return [Draw(number, *self._tasks.task(number), version) for number in numbers]
        return await asyncio.to_thread(self._draw_with_sampler, numbers, version)

    def _draw_with_sampler(self, numbers: Sequence[int], version: int) -> list[Draw]:
        storage = self._worker.storage
        task_ids = storage.read(task_history.drawn_tasks, numbers)
        if new_draws := [self._choose(number, version) for number in numbers if number not in task_ids]:
            task_ids |= storage.write(task_history.put_draws, new_draws)
        tasks = {number: self._tasks.by_id(task_ids[number]) for number in numbers}
        # A task may be drawn twice in an epoch, so its group is named for the number instead.
        return [
            Draw(number, task, f"{task.id}:draw{number}", version, self._cohort(task)) for number, task in tasks.items()
        ]

    def _choose(self, number: int, version: int) -> Visit:
        rng = np.random.default_rng([self._config.seed, number])
        candidates = self._tasks.candidates(number, self._config.tasks.candidates, rng)
        histories = self._histories(candidates, version)
        scores = [self._score(task, history, rng) for task, history in zip(candidates, histories, strict=True)]
        best = candidates[scores.index(max(scores))]
        return Visit(number, TaskRow.of(best, "train"), version, self._cohort(best))

    def _histories(self, tasks: Sequence[Task], version: int) -> list[History]:
        storage = self._worker.storage
        cohorts = [self._cohort(task) for task in tasks]
        by_task = storage.read(task_history.task_visits, [task.id for task in tasks], version)
        by_cohort = storage.read(task_history.cohort_visits, set(filter(None, cohorts)), version)
        histories = []
        for task, cohort in zip(tasks, cohorts, strict=True):
            peers = [
                fill_missing(rewards) for task_id, rewards in by_cohort.get(cohort or "", ()) if task_id != task.id
            ]
            histories.append(History(map(fill_missing, by_task.get(task.id, ())), peers))
        return histories

    def _score(self, task: Task, history: History, rng: np.random.Generator) -> float:
        assert self._sampler is not None
        try:
            score = self._sampler(task, history, rng)
            if not hasattr(score, "__float__") or math.isnan(score):
                raise ValueError(f"it must return a number, not {score!r:.80}")
            return float(score)
        except Exception as error:
            name = plugins.label("sampler", self._config.tasks.sampler)
            raise self._worker.abort_run(
                f"The sampler {name} failed on {task.id}: {describe_failure(error)}"
            ) from error

    def _cohort(self, task: Task) -> str | None:
        """Return a short key for the tasks of one dataset that have the same value in the sampler's `by` column."""
        value = column_value(task.row, self._cohort_column) if self._cohort_column else None
        if value is None:
            return None
        return hashlib.sha256(json.dumps([source_of(task), value], sort_keys=True).encode()).hexdigest()[:16]
