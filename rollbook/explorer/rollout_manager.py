"""Keep the run supplied: claim tasks as far as there is room, roll them out, screen them and store them."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Mapping
from typing import Self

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

# Seconds between looks for room that another process has freed. Under a staleness bound it comes with new weights.
RECHECK, RECHECK_UNDER_BOUND = 0.25, 1.0


class RolloutManager:
    def __init__(self, config: Config, worker: Worker, rollouts: RolloutRunner, tasks: TaskSampler) -> None:
        self._config, self._worker, self._rollouts, self._tasks = config, worker, rollouts, tasks
        self._pipeline = Pipeline.of(config)
        self._screening = asyncio.Lock()  # an operator sees one group at a time
        self._useless: Counter[str] = Counter()  # since the last group that can train, by reason
        self._failed = 0  # tasks in a row
        self._warned_of_truncation = False
        self._last: asyncio.Task[None] | None = None
        self._asked: tuple[int, int] | None = None  # the version and the free slots at the last look for room
        self._wait, self._recheck = Poller(), 0.0
        self.running: dict[TaskClaim, asyncio.Task[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def refill(self, version: int) -> bool:
        """Start as many tasks as there is room for. Return True if an explorer on its own has stored them all."""
        worker = self._worker
        finished = [claim for claim, task in self.running.items() if task.done()]
        for claim in finished:
            self.running.pop(claim).result()
        if finished or self._asked != (version, self._free_slots()):
            self._wait = Poller()
        elif time.monotonic() < self._recheck:
            return False
        began = time.monotonic()
        reservation = await worker.write(
            rollout_scheduler.reserve_tasks, worker.id, worker.plan, version, self._free_slots()
        )
        for claim in reservation.held:
            if claim not in self.running:
                self._start(claim)
        self._asked, now = (version, self._free_slots()), time.monotonic()
        least = RECHECK if worker.plan.max_staleness is None else RECHECK_UNDER_BOUND
        self._recheck = now + min(max(least, 20 * (now - began)), 5)  # many explorers share one lock, and back off
        return reservation.filled

    async def pause(self) -> None:
        """Sleep until the next poll, or until a task finishes."""
        self._worker.doing = f"running {len(self.running)} task(s)" if self.running else "waiting for room"
        if self.running:
            pause = self._wait.pause(f"the episodes of {len(self.running)} task(s), each bound by explorer.timeout")
            pause = max(pause, RECHECK) if self._config.sync.lockstep else pause  # no weights can come meanwhile
            await asyncio.wait(self.running.values(), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(self._wait.pause(lambda: f"room or new weights; {self._worker.report_on('trainer')}"))

    def cancel(self) -> None:
        """Give up what is in flight. Its tasks are run again if the run goes on."""
        while self.running:
            task = self.running.popitem()[1]
            if not task.cancel() and not task.cancelled():
                task.exception()  # others often fail as the first did, which has been reported

    def _free_slots(self) -> int:
        explorer = self._config.explorer
        return math.ceil((explorer.concurrency - self._rollouts.unfinished) / explorer.group_size)

    def _start(self, claim: TaskClaim) -> None:
        task, group_id = self._tasks.task(claim.task_number)
        group_id += f"~{claim.attempt}" if claim.attempt else ""
        rolling = self._rollouts.start(task, group_id, self._config.explorer.group_size)
        after = self._last if self._config.sync.lockstep else None
        self._last = self.running[claim] = asyncio.create_task(self._produce(claim, rolling, after))

    async def _produce(self, claim: TaskClaim, rolling: Awaitable[Rollout], after: asyncio.Task[None] | None) -> None:
        rollout = await rolling
        if after:  # lockstep stores in task order, however the rollouts finish
            await asyncio.wait([after])
        verdict, broken = None, None
        async with self._screening:
            try:
                if rollout.group and rollout.failures and not rollout.succeeded:
                    verdict = self._pipeline.drop(rollout.group, "failed")
                elif rollout.group:
                    verdict = await self._pipeline.apply(rollout.group)
            except OperatorError as error:
                broken = error  # the group is stored without a verdict, and gets one from the trainer later
            entry = (
                GroupInsert(rollout.group, verdict, False, claim.task_number, claim.attempt) if rollout.group else None
            )
            arguments = (claim, entry, rollout.failures, self._worker.plan)
            outside = await self._worker.write(rollout_scheduler.store_rollout, *arguments)
        if broken:
            raise broken
        if verdict and self._pipeline.train_truncated is False:
            self._warn_of_truncation(verdict.tally)
        self._count(rollout, "buffer.where" if outside else verdict.group_dropped_by if verdict else "failed")

    def _count(self, rollout: Rollout, useless: str | None) -> None:
        """End the run, rather than generate for ever, when nothing that is generated can train."""
        self._failed = 0 if rollout.succeeded else self._failed + bool(rollout.failures)
        self._useless = self._useless + Counter([useless]) if useless else Counter()
        if rollout.failures and self._failed >= self._config.explorer.max_failed_tasks:
            failure = rollout.failures[0]
            raise self._worker.abort_run(
                f"{self._failed} tasks in a row failed (explorer.max_failed_tasks), the last in its {failure.stage}: "
                f"{failure.error}. The `failures` view has the tracebacks. If the cure is another setting, use a "
                "new run_dir."
            )
        if (streak := self._useless.total()) >= self._config.buffer.max_dropped_groups:
            raise self._worker.abort_run(
                f"{self._describe()} buffer.max_dropped_groups sets how many in a row end a run."
            )
        if streak >= 8 and streak.bit_count() == 1:
            log.warning("%s", self._describe())

    def _warn_of_truncation(self, tally: Mapping[str, float]) -> None:
        if not self._warned_of_truncation and 2 * tally.get("truncated", 0) > tally.get("episodes", 0):
            self._warned_of_truncation = True
            log.warning(
                "Most of a group's responses were truncated. They are not distilled, and the short ones alone teach "
                "little. In a new run_dir, raise model.max_response_tokens or set trainer.algorithm.train_truncated."
            )

    def _describe(self) -> str:
        counts = self._useless.most_common()
        reasons = ", ".join(f"{count} by {reason}" for reason, count in counts)
        hint = " Raise the model's token limits, in a new run_dir." if "truncated" in counts[0][0] else ""
        return f"The last {self._useless.total()} groups were all kept from training: {reasons}.{hint}"
