"""Keep the buffer supplied: claim as many tasks as flow control allows, roll them out, filter them and store them."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Mapping
from typing import Self

from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import rollout_scheduler
from rollbook.coordinator.rollout_scheduler import TaskClaim
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import TaskSampler
from rollbook.explorer.rollout import Rollout, RolloutRunner
from rollbook.operators.pipeline import OperatorError, Pipeline
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RECHECK = 0.25  # seconds between checks for capacity that another worker has freed
RECHECK_WITH_MAX_STALENESS = 1.0  # Capacity then comes with new weights, which trigger a check anyway.


class RolloutManager:
    """Holds the rollouts that one explorer has in flight. Leaving its `with` block cancels them."""

    def __init__(self, config: Config, worker: Worker, runner: RolloutRunner, tasks: TaskSampler) -> None:
        self._config, self._worker, self._runner, self._tasks = config, worker, runner, tasks
        self.running: dict[TaskClaim, asyncio.Task[None]] = {}
        self._last_started: asyncio.Task[None] | None = None
        self._pipeline = Pipeline.from_config(config)
        self._pipeline_lock = asyncio.Lock()  # An operator sees one group at a time.
        self._dropped_streak: Counter[str] = Counter()  # groups dropped since the last trainable one, by reason
        self._failed_streak = 0  # consecutive tasks that failed
        self._warned_of_truncation = False
        self._last_request: tuple[int, int] | None = None  # the weight version and free slots of the last reservation
        self._next_request_time = 0.0
        self._poller = Poller()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def any_done(self) -> bool:
        return any(job.done() for job in self.running.values())

    def all_done(self) -> bool:
        return all(job.done() for job in self.running.values())

    async def refill(self, version: int) -> bool:
        """Start as many tasks as flow control allows. Return True if all tasks are stored and no trainer is running."""
        worker = self._worker
        finished = [claim for claim, job in self.running.items() if job.done()]
        for claim in finished:
            self.running.pop(claim).result()
        if finished or self._last_request != (version, self._free_slots()):
            self._poller = Poller()
        elif time.monotonic() < self._next_request_time:
            return False
        start_time = time.monotonic()
        reservation = await worker.write(
            rollout_scheduler.reserve_tasks, worker.id, worker.limits, version, self._free_slots()
        )
        for claim in reservation.held:
            if claim not in self.running:
                self._start(claim)
        self._last_request = version, self._free_slots()
        # All explorers share one database lock, so an explorer asks less often when the request was slow.
        now = time.monotonic()
        min_delay = RECHECK if worker.limits.max_staleness is None else RECHECK_WITH_MAX_STALENESS
        self._next_request_time = now + min(max(min_delay, 20 * (now - start_time)), 5)
        return reservation.exhausted

    async def wait(self) -> None:
        """Sleep until the next poll is due, or until a running task finishes."""
        worker = self._worker
        if not self.running:
            worker.status = "waiting for buffer capacity"
            cause = "the trainer to use the buffered groups or publish new weights"
            await asyncio.sleep(self._poller.next_delay(lambda: f"{cause}; {worker.report_on('trainer')}"))
            return
        worker.status = f"running {len(self.running)} task(s)"
        delay = self._poller.next_delay(
            f"the episodes of {len(self.running)} task(s), each limited by explorer.timeout"
        )
        if self._config.sync.lockstep:  # No new weights can arrive while tasks are running.
            delay = max(delay, RECHECK)
        await asyncio.wait(self.running.values(), timeout=delay, return_when=asyncio.FIRST_COMPLETED)

    def cancel(self) -> None:
        """Cancel the rollouts in flight. Their tasks are run again if the run continues."""
        while self.running:
            _, job = self.running.popitem()
            if not job.cancel() and not job.cancelled():
                job.exception()  # This silences asyncio. Jobs often fail like the first one, which has been reported.

    def _free_slots(self) -> int:
        """Return how many more groups fit within `explorer.concurrency`."""
        explorer = self._config.explorer
        return math.ceil((explorer.concurrency - self._runner.unfinished) / explorer.group_size)

    def _start(self, claim: TaskClaim) -> None:
        task, group_id = self._tasks.task(claim.task_number)
        if claim.attempt:
            group_id += f"~{claim.attempt}"
        rollout = self._runner.start(task, group_id, self._config.explorer.group_size)
        previous = self._last_started if self._config.sync.lockstep else None
        self._last_started = self.running[claim] = asyncio.create_task(self._collect(claim, rollout, previous))

    async def _collect(
        self, claim: TaskClaim, running_rollout: Awaitable[Rollout], previous: asyncio.Task[None] | None
    ) -> None:
        """Wait for a rollout, run the operators on its group, and store it."""
        rollout = await running_rollout
        if previous:  # In lockstep, groups are stored in task order, whichever rollout finishes first.
            await asyncio.wait([previous])
        async with self._pipeline_lock:
            try:
                result = await self._filter(rollout)
            except OperatorError:
                await self._store(claim, rollout, None)  # The trainer filters the group later.
                raise
            excluded_by_where = await self._store(claim, rollout, result)
        if result and self._pipeline.train_truncated is False:
            self._warn_of_truncation(result.metric_sums)
        self._count_failure(rollout)
        dropped_by = result.group_dropped_by if result else "failed"
        self._count_drop("buffer.where" if excluded_by_where else dropped_by)

    async def _filter(self, rollout: Rollout) -> FilterResult | None:
        if not rollout.group:
            return None
        if rollout.failures and not rollout.succeeded:
            return self._pipeline.drop(rollout.group, "failed")
        return await self._pipeline.apply(rollout.group)

    async def _store(self, claim: TaskClaim, rollout: Rollout, result: FilterResult | None) -> bool:
        """Store a rollout and release its claim. Return whether `buffer.where` excludes its group."""
        worker, group = self._worker, rollout.group
        insert = GroupInsert(group, result, task_number=claim.task_number, attempt=claim.attempt) if group else None
        return await worker.write(rollout_scheduler.store_rollout, claim, insert, rollout.failures, worker.limits)

    def _count_failure(self, rollout: Rollout) -> None:
        """Abort the run when `explorer.max_failed_tasks` tasks in a row have failed."""
        if rollout.succeeded:
            self._failed_streak = 0
        elif rollout.failures:
            self._failed_streak += 1
            if self._failed_streak >= self._config.explorer.max_failed_tasks:
                failure = rollout.failures[0]
                raise self._worker.abort_run(
                    f"{self._failed_streak} tasks in a row failed (explorer.max_failed_tasks), the last in its "
                    f"{failure.stage}: {failure.error}. The `failures` view has the tracebacks. Model and explorer "
                    "settings cannot change on resume. To change one, use a new run_dir."
                )

    def _count_drop(self, dropped_by: str | None) -> None:
        """Abort the run when `buffer.max_dropped_groups` groups in a row were dropped, rather than generate forever."""
        if not dropped_by:
            self._dropped_streak.clear()
            return
        self._dropped_streak[dropped_by] += 1
        streak = self._dropped_streak.total()
        counts = self._dropped_streak.most_common()
        reasons = ", ".join(f"{count} by {reason}" for reason, count in counts)
        message = f"The last {streak} groups were all excluded from training: {reasons}."
        if "truncated" in counts[0][0]:
            message += " Raise the model's token limits, in a new run_dir."
        if streak >= self._config.buffer.max_dropped_groups:
            raise self._worker.abort_run(f"{message} buffer.max_dropped_groups sets how many in a row end a run.")
        if streak >= 8 and streak.bit_count() == 1:  # The warning repeats at each power of two.
            log.warning("%s", message)

    def _warn_of_truncation(self, metric_sums: Mapping[str, float]) -> None:
        if not self._warned_of_truncation and 2 * metric_sums.get("truncated", 0) > metric_sums.get("episodes", 0):
            self._warned_of_truncation = True
            log.warning(
                "Most of a group's responses were truncated. They are not distilled, and the short ones alone teach "
                "little. In a new run_dir, raise model.max_response_tokens or set trainer.algorithm.train_truncated."
            )
