"""Decide when an explorer evaluates, and keep its engine's weights in step with both evaluation and training."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Self

from rollbook.config import Config
from rollbook.coordinator import evaluations
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.explorer import evaluation
from rollbook.explorer.engine_manager import EngineManager
from rollbook.explorer.rollout import RolloutRunner
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync import evaluation_weights
from rollbook.sync.publisher import Announcement
from rollbook.sync.weights import WeightsRef

log = logging.getLogger(__name__)


class Evaluator:
    """Runs this explorer's part of each evaluation, oldest version first. Leaving its `with` block cancels it.

    The trainer saves the versions that are due. The base model and the final version are evaluated even if it has not.
    """

    def __init__(
        self,
        config: Config,
        worker: Worker,
        runner: RolloutRunner,
        datasets: Sequence[TaskDataset],
        engine_manager: EngineManager,
    ) -> None:
        self._config, self._worker, self._runner = config, worker, runner
        self._datasets, self._engine_manager = datasets, engine_manager
        self._in_background = evaluation_weights.evaluates_in_background(config)
        self._beside_training = self._in_background
        self._job: asyncio.Task[None] | None = None
        self._version = 0  # the version that `_job` evaluates
        self._checksums: dict[int, str] = {}  # of the saved versions
        self._idle_state: tuple[Announcement | None, bool] | None = None  # Nothing is due until this changes.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._job and not self._job.cancel() and not self._job.cancelled():
            self._job.exception()  # This silences asyncio. The error that ends the block is the one to report.

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    async def sync_weights(self, published: Announcement | None, is_finished: bool) -> bool:
        """Load the published weights, and start any evaluation that is due. Return whether training may go on.

        If it may not, this has waited for an evaluation or for a retry, and the caller must read the run's state again.
        """
        if not self._datasets or self._idle_state == (published, is_finished):
            return await self._engine_manager.sync_weights(published)
        if self._job and self._job.done():
            await self._finish_job()
        self._beside_training = self._in_background and not is_finished
        schedule = await asyncio.to_thread(self._worker.storage.read, evaluations.schedule)
        self._checksums |= schedule.checksums

        if not self._job and schedule.evaluated is None:
            self._start(0)  # The base model is evaluated first, however far the trainer has got.
        if not await self._must_keep_weights() and not await self._engine_manager.sync_weights(published):
            return False
        if not self._job and (version := self._next_version(schedule, is_finished)) is not None:
            self._start(version)
        if self._job and not self._beside_training:
            await self._finish_job()
            return False
        self._idle_state = None if self._job else (published, is_finished)
        return True

    async def _must_keep_weights(self) -> bool:
        """Return whether the engine holds the version that it is evaluating, and could not load it again."""
        if not self._job or self._version != self._engine_manager.version:
            return False
        if self._version not in self._checksums:
            return True
        return not await asyncio.to_thread(evaluation_weights.is_saved, self._config, self._version)

    def _next_version(self, schedule: evaluations.Schedule, is_finished: bool) -> int | None:
        loaded = self._engine_manager.version
        due = [version for version in schedule.checksums if version <= loaded]
        if is_finished and loaded > (schedule.evaluated or 0):
            due.append(loaded)
        return min(due, default=None)

    def _start(self, version: int) -> None:
        self._version = version
        self._job = asyncio.create_task(self._evaluate() if self._in_background else self._evaluate_alone())

    async def _finish_job(self) -> None:
        assert self._job
        await self._job
        self._job = None

    async def _evaluate_alone(self) -> None:
        async with self._engine_manager.evaluating():
            await self._evaluate()

    async def _evaluate(self) -> None:
        config, worker, version = self._config, self._worker, self._version

        async def run_tasks() -> None:
            await evaluation.evaluate(
                config, worker, self._runner, self._datasets, version, beside_training=lambda: self._beside_training
            )

        try:
            await self._engine_manager.take_turns_during(run_tasks, version, self._saved_weights)
        except WeightLoadError as error:
            await self._withdraw(error)
        schedule = await asyncio.to_thread(worker.storage.read, evaluations.schedule)
        await asyncio.to_thread(evaluation_weights.remove_evaluated, config, schedule.evaluated)

    async def _withdraw(self, error: WeightLoadError) -> None:
        """Leave the evaluation to the other explorers, and wait until it has ended. They may yet die or withdraw."""
        worker, version = self._worker, self._version
        while (outcome := await worker.write(evaluations.withdraw, worker.id, version)) == "left to others":
            await asyncio.sleep(evaluation.RECLAIM_SECONDS)
        if outcome == "given up":
            log.warning("Version %d is not evaluated, because no explorer could load its weights: %s", version, error)

    def _saved_weights(self) -> WeightsRef:
        return evaluation_weights.saved_weights(self._config, self._version, self._checksums[self._version])
