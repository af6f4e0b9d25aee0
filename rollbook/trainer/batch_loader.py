"""The trainer's side of the buffer: wait for batches, commit steps, and read logged steps back."""

import asyncio
import logging
import time
from collections import Counter

from rollbook import plugins
from rollbook.buffer import leases, read, retention, sampling
from rollbook.buffer.read import LoadedBatch
from rollbook.config import Config
from rollbook.coordinator import batches, workers
from rollbook.coordinator.doorbell import Doorbell
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import TaskSampler
from rollbook.errors import StorageError
from rollbook.experience import Group, require_finite
from rollbook.operators.pipeline import Pipeline
from rollbook.policy.base import Policy
from rollbook.trainer.learner import StepResult
from rollbook.trainer.offline_data import examples_of
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RECHECK = 0.5  # seconds between looks at the buffer while no group arrives
MAX_REJECTED_BATCHES = 8  # in a row


class BatchLoader:
    def __init__(self, config: Config, worker: Worker, examples: TaskSampler | None) -> None:
        """`examples` are the dataset of an algorithm that generates nothing, or else `trainer.expert`."""
        self._config, self._worker, self._storage = config, worker, worker.storage
        self._pipeline, self._async = Pipeline.of(config), asyncio.Runner()
        self._strategy = plugins.build("strategy", config.buffer.strategy)
        order = sampling.order_of(self._strategy, config.seed)
        self._selection = sampling.Selection(order, config.buffer.max_uses, screened_only=True)
        self._rejected: Counter[str] = Counter()
        self._doorbell = Doorbell(worker.id)
        self._examples = examples_of(config, worker, examples, self._pipeline)
        self._storage.write(sampling.create_index, order)
        self.last_step = self._storage.write(batches.start_training, worker.id, worker.plan, self._pipeline.signature)

    def next_batch(self, policy: Policy) -> LoadedBatch | None:
        """Block until the next step's groups are there. None: the run has ended, or was asked to stop."""
        step = self.last_step + 1
        if self._examples.is_warm_up(step):
            batch = None if self._worker.stopping.is_set() else LoadedBatch()
        else:
            batch = self._from_buffer(policy)
        if batch:
            batch.groups += self._examples.to_add(policy, step)
        return batch

    def _from_buffer(self, policy: Policy) -> LoadedBatch | None:
        worker, step = self._worker, self.last_step + 1
        wait, newest, recheck = Poller(), None, 0.0
        cause = ""

        def notice() -> str:
            return f"{cause}; {worker.report_on('explorer')}"

        while step <= worker.plan.steps and not worker.stopping.is_set():
            self._examples.refill(policy)
            before, newest = newest, self._storage.read(batches.newest_group_pk)
            if newest != before or time.monotonic() >= recheck:
                offer = self._storage.write(
                    batches.lease_batch, worker.id, worker.plan, self._selection, step, durable=False
                )
                if offer.unscreened:
                    self._screen(offer.unscreened)
                    recheck = 0.0
                    continue
                if offer.batch:
                    if batch := self._accept(self._storage.read(read.load_groups, offer.batch), policy):
                        worker.doing = f"training step {step}"
                        return batch
                    recheck = 0.0
                    continue
                if not offer.waiting_for:
                    log.info("the tasks and the buffer are used up after step %d", self.last_step)
                    return None
                cause, recheck = f"{offer.waiting_for} for step {step}", time.monotonic() + RECHECK
                worker.doing = f"waiting for {cause}"
            self._doorbell.sleep(wait.pause(notice))
        return None

    def commit(self, batch: LoadedBatch, update: StepResult, seconds: float) -> dict[str, float]:
        """Make the step part of the log, and return all its metrics."""
        step, worker, examples = self.last_step + 1, self._worker, self._examples
        versions = [r.policy_version for g in batch.groups for r in g.experiences if r.policy_version is not None]
        metrics = update.metrics | {"time/step": seconds, "train/staleness": step - 1 - min(versions, default=step - 1)}
        priorities = self._priorities(batch, update.advantages)
        use = leases.Ack(
            worker.id, batch.seqs, batch.record_ids, worker.plan.max_uses, step, update.advantages, priorities
        )
        metrics = self._storage.write(
            batches.commit_step, worker.plan, use, metrics, examples.unstored, examples.cursor
        )
        self.last_step, examples.unstored = step, []
        self._rejected.clear()
        return metrics

    def reject(self, seqs: list[int], reason: str, detail: str) -> None:
        """Drop groups that turned out not to be trainable, and hand back the rest of the batch."""
        log.warning("%d group(s) dropped as %s: %s", len(seqs), reason, detail)
        self._storage.write(leases.drop, seqs, reason)
        self._storage.write(workers.release_all, self._worker.id)
        self._rejected[reason] += 1
        limit = MAX_REJECTED_BATCHES if reason == "non_finite" else self._config.buffer.max_dropped_groups
        if self._rejected[reason] >= limit:
            raise self._worker.abort_run(f"{limit} batches in a row were dropped as {reason}. In the last, {detail}.")

    def logged(self, step: int) -> list[Group]:
        """A committed step's groups in their logged order, whatever strategy, staleness and operators now say."""
        loaded = self._storage.read(read.load_groups, self._storage.read(batches.groups_of_step, step))
        if loaded.damaged or not loaded.groups:
            cause = "; ".join(loaded.damaged.values()) or "its records are no longer in the buffer"
            raise StorageError(f"Step {step} cannot be redone: {cause}.")
        return loaded.groups

    def prune(self) -> None:
        _, keep_steps = self._storage.limits(None, self._config.buffer.keep_steps)
        retention.enforce(self._storage, keep_steps)

    def _screen(self, seqs: list[int]) -> None:
        """Give verdicts to groups that no explorer screened with these operators."""
        self._worker.doing = "running operators"
        loaded = self._storage.read(read.load_groups, seqs, True)
        for seq, group in zip(loaded.seqs, loaded.groups, strict=True):
            verdict = self._async.run(self._pipeline.apply(group))
            self._storage.write(
                batches.store_filter_result, seq, group, verdict, self._worker.plan.where, durable=False
            )
        self._set_damaged_aside(loaded)

    def _accept(self, batch: LoadedBatch, policy: Policy) -> LoadedBatch | None:
        if self._set_damaged_aside(batch):
            return None
        for seq, group in zip(batch.seqs, batch.groups, strict=True):
            if reason := next(filter(None, map(policy.validate_record, group.experiences)), None):
                self.reject([seq], reason, f"the model cannot score {group.id}")
                return None
        return batch

    def _set_damaged_aside(self, loaded: LoadedBatch) -> bool:
        if loaded.damaged:
            self.reject(list(loaded.damaged), leases.CORRUPT, "; ".join(loaded.damaged.values()))
        return bool(loaded.damaged)

    def _priorities(self, batch: LoadedBatch, advantages: list[float]) -> dict[int, float]:
        if not hasattr(self._strategy, "after_training"):
            return {}
        priorities, start = {}, 0
        for seq, group in zip(batch.seqs, batch.groups, strict=False):  # expert examples come last, and have none
            end = start + len(group.experiences)
            if (priority := self._strategy.after_training(group, advantages[start:end])) is not None:
                priorities[seq] = require_finite("a strategy's priority", priority)
            start = end
        return priorities
