"""The explorer's main loop: load the trainer's newest weights, evaluate when due, and generate rollouts."""

import asyncio
import logging
from typing import Any, NamedTuple

from rollbook.config import Config
from rollbook.coordinator import best_evaluation, rollout_scheduler, run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import RollbookError
from rollbook.explorer.engine_manager import manage_engine
from rollbook.explorer.evaluator import Evaluator
from rollbook.explorer.rollout import RolloutRunner
from rollbook.explorer.rollout_manager import RolloutManager
from rollbook.sync.publisher import Announcement

log = logging.getLogger(__name__)


class _RunState(NamedTuple):
    """What the explorer polls. Each field is read from the `run_state` key of the same name."""

    published: Announcement | None  # The trainer's newest weights.
    finished: dict[str, Any] | None  # The mark that a trainer leaves when it ends the run.
    halted: str | None  # The reason why a worker has aborted the run.
    plan: dict[str, Any] | None  # The current trainer's id and limits.


async def explore(config: Config, worker: Worker, tasks: RunDatasets, expect_trainer: bool) -> None:
    """Generate rollouts until the trainer has finished and its last weights are evaluated. Cancel it to stop early."""
    # A finished run that is being extended still holds its old `finished` mark, which must not end this loop.
    earlier_finish = worker.storage.write(rollout_scheduler.start_exploring, worker.limits, len(tasks.train))
    if worker.storage.read(best_evaluation.is_out_of_patience, config.evaluation):
        earlier_finish = None  # The run has stopped early, and no trainer will take it further.
    async with manage_engine(config, worker) as engine_manager:
        runner = RolloutRunner(config, engine_manager.engine, engine_manager.wake, engine_manager.turns)
        with (
            RolloutManager(config, worker, runner, tasks.train, engine_manager.engine) as rollouts,
            Evaluator(config, worker, runner, tasks.eval, engine_manager) as evaluator,
        ):
            while True:
                state = _RunState(*await asyncio.to_thread(worker.storage.read, run_state.get_many, *_RunState._fields))
                is_finished = state.finished not in (None, earlier_finish)
                is_idle = rollouts.all_done()
                if state.plan and rollouts.any_done():
                    await engine_manager.notify_trainer(state.plan["trainer"], is_idle)
                if state.halted:
                    raise RollbookError(state.halted)
                if is_finished:
                    rollouts.cancel()
                if is_idle:
                    await engine_manager.yield_gpu_if_requested()

                # In an asynchronous run, an evaluation that this starts goes on in the background.
                if not await evaluator.sync_weights(state.published, is_finished):
                    continue  # It has waited for an evaluation, or until a failed load may be retried.
                if is_finished:
                    return

                # Each rollout that this starts is generated, scored, filtered and stored in the background.
                tasks_exhausted = await rollouts.refill(engine_manager.version)
                if tasks_exhausted and not expect_trainer and not evaluator.is_busy:
                    log.info("Every task's group is stored, and no trainer is running.")
                    return
                if not rollouts.running and not evaluator.is_busy:
                    await engine_manager.release_gpu()
                await engine_manager.wait_unless_new_weights(rollouts.wait())
