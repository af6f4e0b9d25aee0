"""The trainer's access to the buffer: it waits for batches, commits steps, and reads committed steps back."""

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
from rollbook.experience import WrittenGroup, require_finite
from rollbook.policy.base import Policy, rejection_reason
from rollbook.trainer.filtering import TrainerFilter
from rollbook.trainer.learner import StepResult
from rollbook.trainer.offline_data import DatasetSource, ExpertMix
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5  # between attempts to lease a batch while no group arrives
MAX_NON_FINITE_BATCHES = 8  # in a row


class BatchLoader:
    def __init__(self, config: Config, worker: Worker, examples: TaskSampler | None) -> None:
        """`examples` samples `trainer.expert` if that is set, and otherwise the dataset of an SFT or DPO run."""
        self._config, self._worker, self._storage = config, worker, worker.storage
        self._filter = TrainerFilter(config, worker)
        self._pipeline = self._filter.pipeline
        self._strategy = plugins.build("strategy", config.buffer.strategy)
        order = sampling.order_of(self._strategy, config.seed)
        self._selection = sampling.Selection(order, config.buffer.max_uses, filtered_only=True)
        self._rejected_batches: Counter[str] = Counter()  # since the last commit, by reason
        self._doorbell = Doorbell(worker.id)
        expert = config.trainer.expert
        self._expert = ExpertMix(worker, examples, expert.groups_per_step) if examples and expert else None
        self._dataset = None
        if examples and not expert:
            self._dataset = DatasetSource(worker, examples, self._filter, config.tasks.epochs)
        self._storage.write(sampling.create_index, order)
        self.last_step = self._storage.write(batches.start_training, worker.id, worker.limits, self._pipeline.signature)

    def next_batch(self, policy: Policy) -> LoadedBatch | None:
        """Block until the next step's groups are ready. Return None if the run has ended or was asked to stop."""
        step = self.last_step + 1
        if self._expert and self._expert.is_warmup(step):
            batch = None if self._worker.stopping.is_set() else LoadedBatch()
        else:
            batch = self._wait_for_batch(policy, step)
        if batch and self._expert:
            batch.groups += self._expert.groups_for(policy, step)
        return batch

    def _wait_for_batch(self, policy: Policy, step: int) -> LoadedBatch | None:
        worker, limits, poller = self._worker, self._worker.limits, Poller()
        last_seen_pk, retry_time, waiting_for = None, 0.0, ""

        def describe_wait() -> str:
            return f"{waiting_for}; {worker.report_on('explorer')}"

        while step <= limits.steps and not worker.stopping.is_set():
            if self._dataset:
                self._dataset.refill(policy)
            newest_pk = self._storage.read(batches.newest_group_pk)
            if newest_pk == last_seen_pk and time.monotonic() < retry_time:
                self._doorbell.sleep(poller.next_delay(describe_wait))
                continue
            last_seen_pk, retry_time = newest_pk, 0.0
            lease = self._storage.write(batches.lease_batch, worker.id, limits, self._selection, step, durable=False)
            if lease.unfiltered:
                self._run_operators(lease.unfiltered, policy)
            elif lease.batch:
                batch = self._storage.read(read.load_groups, lease.batch)
                if not self._reject_corrupt(batch) and not self._reject_unscorable(batch, policy):
                    worker.status = f"training step {step}"
                    return batch
            elif lease.waiting_for:
                waiting_for = f"{lease.waiting_for} for step {step}"
                worker.status = f"waiting for {waiting_for}"
                retry_time = time.monotonic() + RETRY_SECONDS
                self._doorbell.sleep(poller.next_delay(describe_wait))
            else:
                log.info("The tasks and the buffer are used up after step %d.", self.last_step)
                break
        return None

    def commit(self, batch: LoadedBatch, result: StepResult, timings: dict[str, float]) -> dict[str, float]:
        """Write the step to the training log in one transaction, and return all its metrics."""
        step, limits = self.last_step + 1, self._worker.limits
        versions = [record.policy_version for group in batch.groups for record in group.experiences]
        oldest_version = min((version for version in versions if version is not None), default=step - 1)
        metrics = result.metrics | timings | {"train/staleness": step - 1 - oldest_version}
        priorities = self._priorities(batch, result.advantages)
        ack = leases.Ack(
            self._worker.id, batch.group_pks, batch.record_ids, limits.max_uses, step, result.advantages, priorities
        )
        expert_examples, cursor = (self._expert.uncommitted, self._expert.cursor) if self._expert else ([], 0)
        metrics = self._storage.write(batches.commit_step, limits, ack, metrics, expert_examples, cursor)
        if self._expert:
            self._expert.uncommitted = []
        self._rejected_batches.clear()
        self.last_step = step
        return metrics

    def reject(self, group_pks: list[int], reason: str, detail: str) -> None:
        """Drop groups that turned out not to be trainable, and release the rest of the batch."""
        log.warning("%d group(s) were dropped as %s: %s", len(group_pks), reason, detail)
        self._storage.write(leases.drop, group_pks, reason)
        self._storage.write(workers.release_all, self._worker.id)
        self._rejected_batches[reason] += 1
        limit = MAX_NON_FINITE_BATCHES if reason == "non_finite" else self._config.buffer.max_dropped_groups
        if self._rejected_batches[reason] >= limit:
            raise self._worker.abort_run(f"{limit} batches in a row were dropped as {reason}. In the last, {detail}.")

    def prune(self) -> None:
        """Delete the groups that `buffer.keep_steps` no longer retains."""
        _, keep_steps = self._storage.limits(None, self._config.buffer.keep_steps)
        retention.enforce(self._storage, keep_steps)

    def _run_operators(self, group_pks: list[int], policy: Policy) -> None:
        """Filter groups that no explorer has filtered with the current operators, and store the results."""
        self._worker.status = "running operators"
        batch, width = self._storage.read(read.load_groups, group_pks, True), self._pipeline.width
        groups = list(zip(batch.group_pks, batch.groups, strict=True))
        for start in range(0, len(groups), width):
            self._filter.filter_stored(dict(groups[start : start + width]), policy)
        self._reject_corrupt(batch)

    def _reject_corrupt(self, batch: LoadedBatch) -> bool:
        """Reject the groups that could not be read, and return whether there were any."""
        if batch.corrupt:
            self.reject(list(batch.corrupt), leases.CORRUPT, "; ".join(batch.corrupt.values()))
        return bool(batch.corrupt)

    def _reject_unscorable(self, batch: LoadedBatch, policy: Policy) -> bool:
        """Reject the first group that the policy cannot score, and return whether there was one."""
        for group_pk, group in zip(batch.group_pks, batch.groups, strict=True):
            if reason := rejection_reason(policy, group):
                self.reject([group_pk], reason, f"the model cannot score {group.id}")
                return True
        return False

    def _priorities(self, batch: LoadedBatch, advantages: list[float]) -> dict[int, float]:
        """Return the groups' new priorities, if the strategy has the optional `after_training` hook."""
        if not hasattr(self._strategy, "after_training"):
            return {}
        priorities, start = {}, 0
        for group_pk, group in zip(
            batch.group_pks, batch.groups, strict=False
        ):  # Expert examples come last, without keys.
            end = start + len(group.experiences)
            is_rollout = not isinstance(group, WrittenGroup)
            if is_rollout and (priority := self._strategy.after_training(group, advantages[start:end])) is not None:
                priorities[group_pk] = require_finite("a strategy's priority", priority)
            start = end
        return priorities
