"""Run the operators in the trainer: on stored groups that need a new filter result, and on a dataset's examples."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollbook.buffer.effects import Entry
from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import batches
from rollbook.coordinator.workers import Worker
from rollbook.data.sft import tokenize_messages
from rollbook.data.stored_tasks import StoredTasks
from rollbook.data.task_sampler import RunDatasets
from rollbook.experience import Group, Task, source_of
from rollbook.operators.operator import Job, Tokenize
from rollbook.operators.pipeline import Filtered, Pipeline
from rollbook.policy.base import Policy, is_language_model


class TrainerFilter:
    """Its methods take up to `pipeline.width` groups, and store their results in one transaction."""

    def __init__(self, config: Config, worker: Worker) -> None:
        self.pipeline = Pipeline.from_config(config)
        self._storage, self._where = worker.storage, worker.limits.where
        self._tasks = StoredTasks(worker.storage, lambda: RunDatasets.read(config) if config.train_sets() else None)
        self._event_loop = asyncio.Runner()

    def filter_stored(self, groups: Mapping[int, Group], policy: Policy) -> None:
        """Filter stored groups, which are given by their keys."""

        async def commit(results: list[Filtered]) -> None:
            entries = [
                Entry(GroupInsert(group, filtered.result), filtered.effects, group_pk)
                for (group_pk, group), filtered in zip(groups.items(), results, strict=True)
            ]
            self._storage.write(batches.store_filtered, entries, self._where, durable=False)

        needs_task = self.pipeline.declares("task")
        jobs = [Job(group, self._tasks.task_of(group) if needs_task else None) for group in groups.values()]
        self._event_loop.run(self.pipeline.filter(jobs, commit, self._storage, _tokenizer_of(policy)))

    def store_examples(self, examples: Sequence[tuple[Task, Group]], cursor: int, policy: Policy) -> list[str | None]:
        """Filter and store examples with the dataset's new position. Return why each cannot be trained on, or None."""

        async def commit(results: list[Filtered]) -> list[str | None]:
            entries = []
            for (task, group), filtered in zip(examples, results, strict=True):
                # An example is not a rollout, so only the operators' metrics are kept.
                sums = {name: value for name, value in filtered.result.metric_sums.items() if "operator/" in name}
                insert = GroupInsert(group, replace(filtered.result, metric_sums=sums), source=source_of(task))
                entries.append(Entry(insert, filtered.effects))
            excluded = self._storage.write(batches.store_example_entries, entries, cursor, self._where, durable=False)
            return [
                "buffer.where" if is_excluded else entry.dropped_by
                for entry, is_excluded in zip(entries, excluded, strict=True)
            ]

        jobs = [Job(group, task) for task, group in examples]
        return self._event_loop.run(self.pipeline.filter(jobs, commit, self._storage, _tokenizer_of(policy)))


def _tokenizer_of(policy: Policy) -> Tokenize | None:
    if not is_language_model(policy):
        return None
    return functools.partial(tokenize_messages, policy.tokenizer, max_tokens=policy.max_model_len)
