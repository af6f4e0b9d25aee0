"""Examples that the trainer puts in the buffer itself, as it needs them: a dataset for SFT or DPO, or expert data."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rollbook.buffer.control import state, stepping
from rollbook.buffer.control.worker import Worker
from rollbook.buffer.writing import Entry, count_waiting
from rollbook.data.examples import check_template, group_of
from rollbook.data.schedule import Schedule
from rollbook.errors import ConfigError
from rollbook.operators.pipeline import Pipeline

log = logging.getLogger(__name__)


class Examples:
    """`cursor` counts the examples taken. It is stored in the transaction that stores them."""

    def __init__(self, worker: Worker, schedule: Schedule, pipeline: Pipeline, epochs: int | None) -> None:
        self._worker, self._schedule, self._pipeline = worker, schedule, pipeline
        self._end = epochs * len(schedule) if epochs else None
        self._checked = False
        self._useless: Counter[str] = Counter()  # since the last one that can train, by reason
        self._async = asyncio.Runner()
        self.cursor: int = worker.storage.read(state.get, state.NEXT_EXAMPLE) or 0

    def top_up(self, policy: Any) -> None:
        """Store examples until a step's worth is waiting, or there are no more."""
        storage, plan, entries = self._worker.storage, self._worker.plan, self._entries(policy)
        while storage.read(count_waiting, plan.groups_per_step) < plan.groups_per_step and (
            entry := next(entries, None)
        ):
            outside = storage.write(stepping.store_examples, [entry], self.cursor, plan.where, durable=False)
            self._count("buffer.where" if outside else entry.dropped_by)

    def take(self, policy: Any, count: int) -> list[Entry]:
        """The next `count` examples that can train, with the dropped ones among them. None is stored yet."""
        taken, entries = [], self._entries(policy)
        while count:
            taken.append(entry := next(entries))
            self._count(entry.dropped_by)
            count -= not entry.dropped_by
        return taken

    def _entries(self, policy: Any) -> Iterator[Entry]:
        """The next examples with their verdicts, those that are dropped included."""
        if not hasattr(policy, "vocabulary"):
            raise ConfigError("Learning from a dataset of conversations needs a language model as model.policy.")
        for tasks in () if self._checked else self._schedule.sets:
            check_template(tasks, policy.vocabulary)
        self._checked = True
        while self._end is None or self.cursor < self._end:
            group = group_of(*self._schedule.task(self.cursor), policy.vocabulary, policy.max_model_len)
            verdict = self._async.run(self._pipeline.screen(group))
            self.cursor += 1
            yield Entry(group, replace(verdict, tally={k: v for k, v in verdict.tally.items() if "/" in k}))

    def _count(self, useless: str | None) -> None:
        """End the run when a whole epoch has given nothing to train on."""
        self._useless = self._useless + Counter([useless]) if useless else Counter()
        streak, epoch = self._useless.total(), len(self._schedule)
        if streak and not streak % 1000:
            log.warning("the last %d examples were all kept from training", streak)
        if streak >= 2 * epoch or streak == self.cursor == epoch:
            reasons = ", ".join(f"{count} by {reason}" for reason, count in self._useless.most_common())
            hint = " They are longer than model.max_model_len." * ("response_truncated" in self._useless)
            raise self._worker.halt(
                f"{self._useless.total()} examples in a row were kept from training: {reasons}.{hint}"
            )
