"""Examples that the trainer puts in the buffer itself, as it needs them: a dataset for SFT or DPO, or expert data."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollbook.buffer.write import GroupInsert, count_waiting
from rollbook.config import Config
from rollbook.coordinator import batches, run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.sft import check_template, group_of
from rollbook.data.task_sampler import TaskSampler
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.operators.pipeline import Pipeline

log = logging.getLogger(__name__)


class OfflineData:
    """What the feed asks of a run's written examples, with the answers of a run that has none."""

    def __init__(self) -> None:
        self.cursor = 0  # counts the examples taken; it is stored in the transaction that stores them
        self.unstored: list[GroupInsert] = []  # of the running step, to be stored with its commit

    def refill(self, policy: Any) -> None:
        """Put in the buffer what the next step should find there."""

    def is_warm_up(self, step: int) -> bool:
        """Whether the step takes nothing from the buffer."""
        return False

    def to_add(self, policy: Any, step: int) -> list[Group]:
        """The groups that the step trains on beside those from the buffer."""
        return []


def examples_of(config: Config, worker: Worker, schedule: TaskSampler | None, pipeline: Pipeline) -> OfflineData:
    if not schedule:
        return OfflineData()
    if expert := config.trainer.expert:
        return _Expert(worker, schedule, expert.groups_per_step)
    return _Dataset(worker, schedule, pipeline, config.tasks.epochs)


class _Scheduled(OfflineData):
    """Examples that are tokenized and screened in the order of a schedule."""

    def __init__(self, worker: Worker, schedule: TaskSampler, pipeline: Pipeline, epochs: int | None) -> None:
        super().__init__()
        self.cursor = worker.storage.read(run_state.get, run_state.NEXT_EXAMPLE) or 0
        self._worker, self._schedule, self._pipeline = worker, schedule, pipeline
        self._end = epochs * len(schedule) if epochs else None
        self._unchecked = list(schedule.sets)  # against the chat template, which comes with the policy
        self._useless: Counter[str] = Counter()  # since the last one that can train, by reason
        self._async = asyncio.Runner()

    def _entries(self, policy: Any) -> Iterator[GroupInsert]:
        """The next examples with their verdicts, those that are dropped included."""
        if not hasattr(policy, "vocabulary"):
            raise ConfigError("Learning from a dataset of conversations needs a language model as model.policy.")
        while self._unchecked:
            check_template(self._unchecked.pop(0), policy.vocabulary)
        while self._end is None or self.cursor < self._end:
            group = group_of(*self._schedule.task(self.cursor), policy.vocabulary, policy.max_model_len)
            verdict = self._async.run(self._pipeline.apply(group))
            self.cursor += 1
            of_operators = {name: count for name, count in verdict.tally.items() if "/" in name}  # it is no rollout
            yield GroupInsert(group, replace(verdict, tally=of_operators))

    def _count(self, useless: str | None) -> None:
        """End the run when a whole epoch has given nothing to train on."""
        if not useless:
            self._useless.clear()
            return
        self._useless[useless] += 1
        streak, epoch = self._useless.total(), len(self._schedule)
        if streak % 1000 == 0:
            log.warning("the last %d examples were all kept from training", streak)
        if streak >= 2 * epoch or streak == self.cursor == epoch:
            reasons = ", ".join(f"{count} by {reason}" for reason, count in self._useless.most_common())
            hint = " They are longer than model.max_model_len." if "response_truncated" in self._useless else ""
            raise self._worker.abort_run(f"{streak} examples in a row were kept from training: {reasons}.{hint}")


class _Dataset(_Scheduled):
    """The data of an algorithm that generates nothing. It goes through the operators and the buffer, as rollouts do."""

    def refill(self, policy: Any) -> None:
        storage, plan, entries = self._worker.storage, self._worker.plan, self._entries(policy)
        while storage.read(count_waiting, plan.groups_per_step) < plan.groups_per_step:
            if (entry := next(entries, None)) is None:
                return
            outside = storage.write(batches.store_examples, [entry], self.cursor, plan.where, durable=False)
            self._count("buffer.where" if outside else entry.dropped_by)


class _Expert(_Scheduled):
    """`trainer.expert`: whole batches during the warm-up, and then a few examples in each. No operator sees them."""

    def __init__(self, worker: Worker, schedule: TaskSampler, per_step: int) -> None:
        no_operators = Pipeline([], truncated_reward=None, needs_reward=False, timeout=0)
        super().__init__(worker, schedule, no_operators, epochs=None)
        self._per_step = per_step

    def is_warm_up(self, step: int) -> bool:
        return step <= self._worker.plan.first_version

    def to_add(self, policy: Any, step: int) -> list[Group]:
        if not self.unstored:  # after a rejected batch they are kept
            count = self._worker.plan.groups_per_step if self.is_warm_up(step) else self._per_step
            self.unstored = self._take(policy, count)
        return [entry.group for entry in self.unstored if not entry.dropped_by]

    def _take(self, policy: Any, count: int) -> list[GroupInsert]:
        """The next `count` examples that can train, with the dropped ones among them."""
        taken, entries = [], self._entries(policy)
        while count:
            entry = next(entries)
            taken.append(entry)
            self._count(entry.dropped_by)
            if not entry.dropped_by:
                count -= 1
        return taken
