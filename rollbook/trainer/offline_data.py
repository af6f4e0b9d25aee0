"""Examples that the trainer itself writes to the buffer as it needs them: an SFT or DPO dataset, or expert data."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from rollbook.buffer.write import GroupInsert, count_waiting
from rollbook.coordinator import batches, run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.sft import check_template, tokenize_example
from rollbook.data.task_sampler import TaskSampler
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.operators.pipeline import Pipeline
from rollbook.policy.base import Policy, is_language_model

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

log = logging.getLogger(__name__)


class OfflineData:
    """Tokenizes and filters a dataset's examples, in the order of its sampler."""

    def __init__(self, worker: Worker, sampler: TaskSampler, pipeline: Pipeline, epochs: int | None) -> None:
        # The cursor counts the examples taken so far. It is stored in the same transaction as they are.
        self.cursor: int = worker.storage.read(run_state.get, run_state.NEXT_EXAMPLE) or 0
        self._worker, self._sampler, self._pipeline = worker, sampler, pipeline
        self._end = epochs * len(sampler) if epochs else None
        self._unchecked_datasets = list(
            sampler.datasets
        )  # The check needs the chat template, which comes with the policy.
        self._dropped_streak: Counter[str] = Counter()  # drops since the last trainable example, by reason
        self._event_loop = asyncio.Runner()

    def _examples(self, policy: Policy) -> Iterator[GroupInsert]:
        """Yield the next examples with their filter results, including the examples that are dropped."""
        policy = require_language_model(policy)
        while self._unchecked_datasets:
            check_template(self._unchecked_datasets.pop(0), policy.tokenizer)
        while self._end is None or self.cursor < self._end:
            group = tokenize_example(*self._sampler.task(self.cursor), policy.tokenizer, policy.max_model_len)
            filter_result = self._event_loop.run(self._pipeline.apply(group))
            self.cursor += 1
            # An example is not a rollout, so only the operators' metrics are kept.
            operator_metrics = {name: count for name, count in filter_result.metric_sums.items() if "/" in name}
            yield GroupInsert(group, replace(filter_result, metric_sums=operator_metrics))

    def _track_drops(self, dropped_by: str | None) -> None:
        """Count consecutive dropped examples, and abort the run once a whole epoch has had nothing to train on."""
        if not dropped_by:
            self._dropped_streak.clear()
            return
        self._dropped_streak[dropped_by] += 1
        streak, epoch_size = self._dropped_streak.total(), len(self._sampler)
        if streak % 1000 == 0:
            log.warning("The last %d examples were all dropped.", streak)
        if streak >= 2 * epoch_size or streak == self.cursor == epoch_size:
            reasons = ", ".join(f"{count} by {reason}" for reason, count in self._dropped_streak.most_common())
            hint = " They are longer than model.max_model_len." if "response_truncated" in self._dropped_streak else ""
            raise self._worker.abort_run(f"{streak} examples in a row were dropped: {reasons}.{hint}")


class DatasetSource(OfflineData):
    """The dataset of an SFT or DPO run. Its examples go through the operators and the buffer, as rollouts do."""

    def refill(self, policy: Policy) -> None:
        """Store examples until a whole batch is waiting in the buffer, or the last epoch has ended."""
        storage, limits, examples = self._worker.storage, self._worker.limits, self._examples(policy)
        while storage.read(count_waiting, limits.groups_per_step) < limits.groups_per_step:
            if (example := next(examples, None)) is None:
                return
            excluded = storage.write(batches.store_examples, [example], self.cursor, limits.where, durable=False)
            self._track_drops("buffer.where" if excluded else example.dropped_by)


class ExpertMix(OfflineData):
    """The `trainer.expert` data: whole batches during the SFT warm-up, then a few per batch. No operator sees it."""

    def __init__(self, worker: Worker, sampler: TaskSampler, groups_per_step: int) -> None:
        no_operators = Pipeline([], truncated_reward=None, needs_reward=False, timeout=0)
        super().__init__(worker, sampler, no_operators, epochs=None)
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
            example = next(examples)
            self.uncommitted.append(example)
            self._track_drops(example.dropped_by)
            if not example.dropped_by:
                groups.append(example.group)
        return groups


def require_language_model(policy: Policy) -> "LanguagePolicy":
    if not is_language_model(policy):
        raise ConfigError("Learning from a dataset of conversations needs a language model as model.policy.")
    return policy
