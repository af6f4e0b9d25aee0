"""Keep the buffer supplied: claim as many tasks as flow control allows, roll them out, filter them and store them."""

import asyncio
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rollbook.buffer.effects import Effects, Entry
from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import rollout_scheduler
from rollbook.coordinator.rollout_scheduler import FinishedTask, TaskClaim
from rollbook.coordinator.workers import Worker
from rollbook.data.sft import tokenize_messages
from rollbook.data.task_sampler import TaskSampler
from rollbook.engines.base import Engine, LanguageEngine
from rollbook.experience import source_of
from rollbook.explorer.rollout import Rollout, RolloutRunner
from rollbook.explorer.task_draws import Draw, TaskDrawer
from rollbook.operators.operator import Job, OperatorError, Tokenize
from rollbook.operators.pipeline import Filtered, Pipeline
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RECHECK = 0.25  # seconds between checks for capacity that another worker has freed
RECHECK_WITH_MAX_STALENESS = 1.0  # Capacity then comes with new weights, which trigger a check anyway.


@dataclass(frozen=True)
class _Generated:
    """A rollout that waits to be filtered and stored."""

    claim: TaskClaim
    draw: Draw
    rollout: Rollout

    @property
    def has_failed(self) -> bool:
        return bool(self.rollout.failures) and not self.rollout.succeeded


class RolloutManager:
    """Holds the rollouts that one explorer has in flight. Leaving its `with` block cancels them."""

    def __init__(
        self, config: Config, worker: Worker, runner: RolloutRunner, tasks: TaskSampler, engine: Engine
    ) -> None:
        self._config, self._worker, self._runner = config, worker, runner
        self._drawer = TaskDrawer(config, worker, tasks)
        self.running: dict[TaskClaim, asyncio.Task[None]] = {}
        self._pipeline = Pipeline.from_config(config)
        self._tokenize: Tokenize | None = None
        if isinstance(engine, LanguageEngine):
            self._tokenize = functools.partial(tokenize_messages, engine.tokenizer, max_tokens=engine.max_model_len)
        self._queue: dict[TaskClaim, _Generated] = {}  # in the order of storing
        self._queue_lock = asyncio.Lock()
        self._last_is_queued: asyncio.Event | None = None  # for the task that was started last
        # Which groups share a call to a batch operator must not depend on timing in lockstep. So tasks are then claimed
        # in waves, and a wave is filtered and stored as a whole. After a kill, the same wave is claimed again.
        self._works_in_waves = config.sync.lockstep and self._pipeline.has_batches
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
        if self._works_in_waves and self.running:
            return False
        if finished or self._last_request != (version, self._free_slots()):
            self._poller = Poller()
        elif time.monotonic() < self._next_request_time:
            return False
        start_time = time.monotonic()
        reservation = await worker.write(
            rollout_scheduler.reserve_tasks, worker.id, worker.limits, version, self._free_slots()
        )
        new_claims = [claim for claim in reservation.held if claim not in self.running]
        draws = await self._drawer.draw([claim.task_number for claim in new_claims], version)
        for claim, draw in zip(new_claims, draws, strict=True):
            self._start(claim, draw)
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
        self._queue.clear()
        self._last_is_queued = None
        while self.running:
            _, job = self.running.popitem()
            if not job.cancel() and not job.cancelled():
                job.exception()  # This silences asyncio. Jobs often fail like the first one, which has been reported.

    def _free_slots(self) -> int:
        """Return how many more groups fit within `explorer.concurrency`."""
        explorer = self._config.explorer
        return math.ceil((explorer.concurrency - self._runner.unfinished) / explorer.group_size)

    def _start(self, claim: TaskClaim, draw: Draw) -> None:
        group_id = f"{draw.group_id}~{claim.attempt}" if claim.attempt else draw.group_id
        rollout = self._runner.start(draw.task, group_id, self._config.explorer.group_size)
        previous_is_queued = self._last_is_queued if self._config.sync.lockstep else None
        self._last_is_queued = is_queued = asyncio.Event()
        self.running[claim] = asyncio.create_task(self._collect(claim, draw, rollout, previous_is_queued, is_queued))

    async def _collect(
        self,
        claim: TaskClaim,
        draw: Draw,
        running_rollout: Awaitable[Rollout],
        previous_is_queued: asyncio.Event | None,
        is_queued: asyncio.Event,
    ) -> None:
        """Wait for a rollout and queue it. Return once it is stored, by this call or with an earlier one's groups."""
        rollout = await running_rollout
        if previous_is_queued:  # In lockstep, groups are stored in task order, whichever rollout finishes first.
            await previous_is_queued.wait()
        self._queue[claim] = _Generated(claim, draw, rollout)
        is_queued.set()
        if self._works_in_waves and self._last_is_queued:
            await self._last_is_queued.wait()
        async with self._queue_lock:
            while claim in self._queue:
                claims = list(self._queue)[: None if self._works_in_waves else self._pipeline.width]
                await self._filter_and_store([self._queue.pop(queued) for queued in claims])

    async def _filter_and_store(self, generated: Sequence[_Generated]) -> None:
        jobs = {
            item.claim: Job(group, item.draw.task)
            for item in generated
            if (group := item.rollout.group) and not item.has_failed
        }

        async def commit(results: list[Filtered]) -> list[tuple[FinishedTask, bool]]:
            return await self._store(generated, dict(zip(jobs, results, strict=True)))

        try:
            stored = await self._pipeline.filter(list(jobs.values()), commit, self._worker.storage, self._tokenize)
        except OperatorError:
            await self._store(generated, {})  # The trainer filters the groups later.
            raise
        for item, (finished, is_excluded) in zip(generated, stored, strict=True):
            entry = finished.entry
            if entry and entry.insert.filter_result and self._pipeline.train_truncated is False:
                self._warn_of_truncation(entry.insert.filter_result.metric_sums)
            self._count_failure(item.rollout)
            dropped_by = entry.dropped_by if entry else "failed"
            self._count_drop("buffer.where" if is_excluded else dropped_by)

    async def _store(
        self, generated: Sequence[_Generated], results: Mapping[TaskClaim, Filtered]
    ) -> list[tuple[FinishedTask, bool]]:
        """Store rollouts and release their claims. Return each with whether `buffer.where` excludes its group."""
        finished = []
        for item in generated:
            entry = self._entry(item, results.get(item.claim))
            finished.append(FinishedTask(item.claim, entry, item.rollout.failures, item.draw.visit(item.rollout)))
        excluded = await self._worker.write(rollout_scheduler.store_rollouts, finished, self._worker.limits)
        return list(zip(finished, excluded, strict=True))

    def _entry(self, item: _Generated, filtered: Filtered | None) -> Entry | None:
        if not (group := item.rollout.group):
            return None
        if item.has_failed:
            filtered = Filtered(self._pipeline.drop(group, "failed"))
        insert = GroupInsert(
            group,
            filtered.result if filtered else None,
            task_number=item.claim.task_number,
            attempt=item.claim.attempt,
            source=source_of(item.draw.task),
            explorer=self._worker.name,
        )
        return Entry(insert, filtered.effects if filtered else Effects())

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
                    f"{failure.stage}: {failure.error}. The `failures` view has the tracebacks."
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
            message += " Raise the model's token limits."
        if streak >= self._config.buffer.max_dropped_groups:
            raise self._worker.abort_run(f"{message} buffer.max_dropped_groups sets how many in a row end a run.")
        if streak >= 8 and streak.bit_count() == 1:  # The warning repeats at each power of two.
            log.warning("%s", message)

    def _warn_of_truncation(self, metric_sums: Mapping[str, float]) -> None:
        if not self._warned_of_truncation and 2 * metric_sums.get("truncated", 0) > metric_sums.get("episodes", 0):
            self._warned_of_truncation = True
            log.warning(
                "Most of a group's responses were truncated. They are not distilled, and the short ones alone teach "
                "little. Raise model.max_response_tokens or set trainer.algorithm.train_truncated."
            )
