"""Examples that the trainer itself writes to the buffer as it needs them: an SFT or DPO dataset, or expert data."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from rollbook.buffer.write import GroupInsert, count_waiting
from rollbook.coordinator import run_state, task_history
from rollbook.coordinator.workers import Worker
from rollbook.data.sft import check_template, tokenize_example
from rollbook.data.task_sampler import TaskSampler
from rollbook.errors import ConfigError
from rollbook.experience import Group, Task, WrittenGroup, source_of
from rollbook.operators.pipeline import Pipeline
from rollbook.policy.base import Policy, is_language_model
from rollbook.trainer.filtering import TrainerFilter

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

log = logging.getLogger(__name__)


class OfflineData:
    """Tokenizes a dataset's examples, in the order of its sampler."""

    def __init__(self, worker: Worker, sampler: TaskSampler, epochs: int | None) -> None:
        # The cursor counts the examples taken so far. It is stored in the same transaction as they are.
        self.cursor: int = worker.storage.read(run_state.get, run_state.NEXT_EXAMPLE) or 0
        self._worker, self._sampler = worker, sampler
        self._end = epochs * len(sampler) if epochs else None
        self._unchecked_datasets = list(
            sampler.datasets
        )  # The check needs the chat template, which comes with the policy.
        self._dropped_streak: Counter[str] = Counter()  # drops since the last trainable example, by reason

    def _examples(self, policy: Policy) -> Iterator[tuple[Task, Group]]:
        """Yield the next examples, including those that cannot be trained on."""
        policy = require_language_model(policy)
        while self._unchecked_datasets:
            check_template(self._unchecked_datasets.pop(0), policy.tokenizer, policy.max_model_len)
        while self._end is None or self.cursor < self._end:
            task, group_id = self._sampler.task(self.cursor)
            self._worker.storage.write(task_history.put_tasks, [task_history.TaskRow.of(task, "train")], durable=False)
            group = tokenize_example(task, group_id, policy.tokenizer, policy.max_model_len)
            self.cursor += 1
            yield task, group

    def _track_drops(self, dropped_by: str | None) -> None:
        """Count consecutive dropped examples, and abort the run once a whole epoch has had nothing to train on."""
        if not dropped_by:
            self._dropped_streak.clear()
            return
        self._dropped_streak[dropped_by] += 1
        streak, epoch_size = self._dropped_streak.total(), len(self._sampler)
        if streak % 1000 == 0:
            log.warning("The last %d examples were all dropped.", streak)
        if streak >= 2 * epoch_size or epoch_size <= streak == self.cursor:
            reasons = ", ".join(f"{count} by {reason}" for reason, count in self._dropped_streak.most_common())
            hint = " They are longer than model.max_model_len." if "response_truncated" in self._dropped_streak else ""
            raise self._worker.abort_run(f"{streak} examples in a row were dropped: {reasons}.{hint}")


class DatasetSource(OfflineData):
    """The dataset of an SFT or DPO run. Its examples go through the operators and the buffer, as rollouts do."""

    def __init__(self, worker: Worker, sampler: TaskSampler, operators: TrainerFilter, epochs: int | None) -> None:
        super().__init__(worker, sampler, epochs)
        self._operators = operators

    def refill(self, policy: Policy) -> None:
        """Store examples until a whole batch is waiting in the buffer, or the last epoch has ended."""
        storage, limits, examples = self._worker.storage, self._worker.limits, self._examples(policy)
        while storage.read(count_waiting, limits.groups_per_step) < limits.groups_per_step:
            if not (taken := list(itertools.islice(examples, self._operators.pipeline.width))):
                return
            for dropped_by in self._operators.store_examples(taken, self.cursor, policy):
                self._track_drops(dropped_by)


class ExpertMix(OfflineData):
    """The `trainer.expert` data: whole batches during the SFT warm-up, then a few per batch. No operator sees it."""

    def __init__(self, worker: Worker, sampler: TaskSampler, groups_per_step: int) -> None:
        super().__init__(worker, sampler, epochs=None)
        self._no_operators = Pipeline([], truncated_reward=None, needs_reward=False, timeout=0)
        self._event_loop = asyncio.Runner()
        self._groups_per_step = groups_per_step
        self.uncommitted: list[GroupInsert] = []  # the current step's examples, which are stored when it commits

    def is_warmup(self, step: int) -> bool:
        return step <= self._worker.limits.first_version

    def groups_for(self, policy: Policy, step: int) -> list[Group]:
        """Return a step's trainable expert examples. After a rejected batch, the same ones are returned again."""
        count = self._worker.limits.groups_per_step if self.is_warmup(step) else self._groups_per_step
        groups = [example.group for example in self.uncommitted if not example.dropped_by]
        examples = self._examples(policy)
        while len(groups) < count:
            task, tokenized = next(examples)
            group = WrittenGroup(id=tokenized.id, experiences=tokenized.experiences)
            filter_result = self._event_loop.run(self._no_operators.apply(group))
            # An example is not a rollout, so it adds to no metric.
            example = GroupInsert(group, replace(filter_result, metric_sums={}), source=source_of(task))
            self.uncommitted.append(example)
            self._track_drops(example.dropped_by)
            if not example.dropped_by:
                groups.append(example.group)
        return groups


def require_language_model(policy: Policy) -> "LanguagePolicy":
    if not is_language_model(policy):
        raise ConfigError("Learning from a dataset of conversations needs a language model as model.policy.")
    return policy
