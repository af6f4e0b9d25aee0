"""Rebuild the weights of the last committed step: load a checkpoint, and redo the later steps from the training log.

`rollbook replay` writes a changed log and resumes from it, so it needs no training loop of its own.
"""

import logging

from rollbook.config import Config
from rollbook.coordinator import run_state, step_log
from rollbook.coordinator.workers import Worker
from rollbook.sync import evaluation_weights
from rollbook.sync.publisher import Publisher
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.early_stopping import keeps_best
from rollbook.trainer.redo import LoggedSteps

log = logging.getLogger(__name__)


def resume(
    config: Config,
    worker: Worker,
    logged_steps: LoggedSteps,
    learner: DistributedLearner,
    checkpoints: Checkpoints,
    publisher: Publisher,
) -> bool:
    """Catch up with the log, and publish the weights that an uninterrupted run would have published by now.

    Return False if the trainer was asked to stop before it had caught up.
    """
    saved_step, last_step = checkpoints.restore(), worker.storage.read(run_state.last_step)
    due_version = last_step - last_step % config.sync.interval
    if last_step:
        log.info("The trainer is resuming after step %d, from the checkpoint of step %d.", last_step, saved_step)
    if last_step and logged_steps.is_stateful:
        log.warning("No checkpoint holds the algorithm's private attributes, so they start again from their defaults.")
    for step in range(saved_step, last_step + 1):
        if worker.stopping.is_set():
            return False
        if step > saved_step:
            worker.status = f"redoing step {step}/{last_step}"
            log.info("The trainer is redoing step %d from the log.", step)
            if result := logged_steps.redo(learner, step):
                worker.storage.write(step_log.complete_replayed_step, step, result.advantages, result.metrics)
        will_be_evaluated = step == last_step and evaluation_weights.schedule_if_due(
            config, worker, step, learner.weights
        )
        if step >= due_version and (publisher.version is None or publisher.version < due_version):
            publisher.publish(step)
        if is_checkpoint_due(config, step, will_be_evaluated):  # A run that keeps crashing must still make progress.
            checkpoints.save(step)
    learner.reconfigure(config.trainer)
    return True


def is_checkpoint_due(config: Config, step: int, will_be_evaluated: bool) -> bool:
    """Return whether to save `step`. A step that is evaluated may turn out to be the best."""
    if config.purpose != "rollouts" and config.evaluation.every:  # The trainer evaluates these runs itself.
        will_be_evaluated = step % config.evaluation.every == 0
    return step % config.trainer.save_every == 0 or (will_be_evaluated and keeps_best(config))
