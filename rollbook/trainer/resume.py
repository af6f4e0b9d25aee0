"""From a checkpoint and the log to the weights of the last committed step.

`rollbook replay` writes a changed log and resumes from it, so it needs no loop of its own.
"""

import logging
from collections.abc import Mapping

from rollbook import plugins
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import step_log
from rollbook.coordinator.workers import Worker
from rollbook.errors import RollbookError
from rollbook.sync.publisher import Publisher
from rollbook.trainer.batch_loader import BatchLoader
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.learner import NonFiniteError, StepResult

log = logging.getLogger(__name__)

# How far a logprob may be off on another device or number of ranks, by the bits of the dtype. Both are generous.
LOGPROB_NOISE = {32: 1e-3, 16: 0.1}
DRIFT_GROWTH = 30  # once the weights differ by rounding, each update can widen the difference


def recover(
    config: Config,
    worker: Worker,
    feed: BatchLoader,
    team: DistributedLearner,
    checkpoints: Checkpoints,
    publisher: Publisher,
) -> bool:
    """Also publishes what an unbroken run would have by now. False means that it was asked to stop."""
    saved = checkpoints.restore()
    due = feed.last_step - feed.last_step % config.sync.interval
    if feed.last_step:
        log.info("resuming after step %d, from the checkpoint of step %d", feed.last_step, saved)
    comparison = (
        None if plugins.build("algorithm", config.trainer.algorithm).__private_attributes__ else LogComparison()
    )
    if feed.last_step and not comparison:
        log.warning("No checkpoint holds the algorithm's private attributes, so they start again from their defaults.")
    for step in range(saved, feed.last_step + 1):
        if worker.stopping.is_set():
            return False
        if step > saved:
            worker.doing = f"redoing step {step}"
            log.info("%s from the log", worker.doing)
            _redo(worker.storage, feed, team, step, comparison)
        if step >= due and (publisher.version is None or publisher.version < due):
            publisher.publish(step)
        if step % config.trainer.save_every == 0:  # so that repeated crashes still make headway
            checkpoints.save(step)
    return True


class LogComparison:
    """Check that each redone step computes what the log says that it computed, within rounding.

    An on-policy loss is near 0 whatever the weights are, so the logprob gap is compared too.
    """

    def __init__(self) -> None:
        self._bits = 32  # of the lowest precision since the checkpoint, then or now
        self._drift = 0.0  # the largest difference so far, in nats a token

    def check(self, step: int, logged: Mapping[str, float], update: StepResult) -> None:
        self._bits = int(min(self._bits, logged.get(step_log.DTYPE_BITS, 32), update.metrics[step_log.DTYPE_BITS]))
        allowed = LOGPROB_NOISE[self._bits] + DRIFT_GROWTH * self._drift
        for name, sensitivity in (("train/loss", update.loss_sensitivity), ("train/logprob_gap", 0.0)):
            if (before := logged.get(name)) is None:
                continue
            difference = abs(update.metrics[name] - before) / (1 + abs(before) + sensitivity)
            if difference > allowed and step_log.DTYPE_BITS in logged:
                raise RollbookError(
                    f"Step {step} cannot be redone as it was trained: its {name} was {before:.6g}, and is now "
                    f"{update.metrics[name]:.6g}, which rounding does not explain. The model's files, the algorithm's "
                    "code or a library must have changed. Restore them and run the same command again. To change them "
                    "on purpose, stop the run with Ctrl-C first, so that it saves a checkpoint of its last step. "
                    "If they cannot be restored, `rollbook replay` with a changed setting trains the log anew."
                )
            self._drift = max(self._drift, difference)


def _redo(
    storage: Storage, feed: BatchLoader, team: DistributedLearner, step: int, comparison: LogComparison | None
) -> None:
    """A step that a replay has changed gets its advantages and metrics the first time that it is trained."""
    if storage.read(step_log.is_skipped, step):
        return
    groups, changed = feed.logged(step), storage.read(step_log.is_pending, step)
    for group in groups if changed else ():  # the model may be another
        if reason := next(filter(None, map(team.policy.validate_record, group.experiences)), None):
            raise RollbookError(f"Step {step} cannot be replayed: the model cannot score {group.id} ({reason}).")
    try:
        update = team.step(groups, step)
    except NonFiniteError as error:
        raise RollbookError(f"Step {step} cannot be redone: {error}.") from error
    if changed:
        storage.write(step_log.complete, step, update.advantages, update.metrics)
    elif comparison:
        comparison.check(step, storage.read(step_log.metrics_of, step), update)
