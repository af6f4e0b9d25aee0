"""Rebuild the weights of the last committed step: load a checkpoint, and redo the later steps from the training log.

`rollbook replay` writes a changed log and resumes from it, so it needs no training loop of its own.
"""

import logging
from collections.abc import Mapping

from rollbook import plugins
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import step_log
from rollbook.coordinator.workers import Worker
from rollbook.errors import RollbookError
from rollbook.policy.base import rejection_reason
from rollbook.sync.publisher import Publisher
from rollbook.trainer.batch_loader import BatchLoader
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.learner import NonFiniteError, StepResult

log = logging.getLogger(__name__)

# These bound, generously, how far a logprob may differ on another device or number of ranks, by the dtype's bits.
LOGPROB_NOISE = {32: 1e-3, 16: 0.1}
DRIFT_GROWTH = 30  # Once the weights differ by rounding, each update can widen the difference.


def resume(
    config: Config,
    worker: Worker,
    loader: BatchLoader,
    learner: DistributedLearner,
    checkpoints: Checkpoints,
    publisher: Publisher,
) -> bool:
    """Catch up with the log, and publish the weights that an uninterrupted run would have published by now.

    Return False if the trainer was asked to stop before it had caught up.
    """
    saved_step, last_step = checkpoints.restore(), loader.last_step
    due_version = last_step - last_step % config.sync.interval
    is_stateful = plugins.build("algorithm", config.trainer.algorithm).__private_attributes__
    comparison = None if is_stateful else LogComparison()
    if last_step:
        log.info("The trainer is resuming after step %d, from the checkpoint of step %d.", last_step, saved_step)
    if last_step and is_stateful:
        log.warning("No checkpoint holds the algorithm's private attributes, so they start again from their defaults.")
    for step in range(saved_step, last_step + 1):
        if worker.stopping.is_set():
            return False
        if step > saved_step:
            worker.status = f"redoing step {step}"
            log.info("The trainer is redoing step %d from the log.", step)
            _redo(worker.storage, loader, learner, step, comparison)
        if step >= due_version and (publisher.version is None or publisher.version < due_version):
            publisher.publish(step)
        if step % config.trainer.save_every == 0:  # A run that keeps crashing must still make progress.
            checkpoints.save(step)
    return True


class LogComparison:
    """Checks that each redone step computes the loss that the log holds for it, within rounding.

    An on-policy loss is near 0 whatever the weights are, so the logprob gap is compared too.
    """

    def __init__(self) -> None:
        self._bits = 32  # the lowest precision since the checkpoint, in the log or now
        self._drift = 0.0  # the largest difference so far, in nats per token

    def check(self, step: int, logged: Mapping[str, float], result: StepResult) -> None:
        self._bits = int(min(self._bits, logged.get(step_log.DTYPE_BITS, 32), result.metrics[step_log.DTYPE_BITS]))
        tolerance = LOGPROB_NOISE[self._bits] + DRIFT_GROWTH * self._drift
        for name, sensitivity in (("train/loss", result.loss_sensitivity), ("train/logprob_gap", 0.0)):
            if logged.get(name) is None:
                continue
            difference = abs(result.metrics[name] - logged[name]) / (1 + abs(logged[name]) + sensitivity)
            if difference > tolerance and step_log.DTYPE_BITS in logged:
                raise RollbookError(
                    f"Step {step} cannot be redone as it was trained: its {name} was {logged[name]:.6g}, and is now "
                    f"{result.metrics[name]:.6g}, which rounding does not explain. The model's files, the algorithm's "
                    "code or a library must have changed. Restore them and run the same command again. To change them "
                    "on purpose, stop the run with Ctrl-C first, so that it saves a checkpoint of its last step. "
                    "If they cannot be restored, `rollbook replay` with a changed setting retrains on the log."
                )
            self._drift = max(self._drift, difference)


def _redo(
    storage: Storage, loader: BatchLoader, learner: DistributedLearner, step: int, comparison: LogComparison | None
) -> None:
    """Train a logged step again. If `rollbook replay` has changed the step, log its new advantages and metrics."""
    if storage.read(step_log.is_skipped, step):
        return
    groups = loader.groups_of_step(step)
    is_changed = storage.read(step_log.is_pending, step)
    if is_changed:  # The replay may also have changed the model.
        for group in groups:
            if reason := rejection_reason(learner.policy, group):
                raise RollbookError(f"Step {step} cannot be replayed: the model cannot score {group.id} ({reason}).")
    try:
        result = learner.step(groups, step)
    except NonFiniteError as error:
        raise RollbookError(f"Step {step} cannot be redone: {error}.") from error
    if is_changed:
        storage.write(step_log.complete_replayed_step, step, result.advantages, result.metrics)
    elif comparison:
        comparison.check(step, storage.read(step_log.metrics_of, step), result)
