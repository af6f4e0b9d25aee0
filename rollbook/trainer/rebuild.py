"""Get the weights of any step from a run's checkpoints and training log, without writing to the run."""

import logging
from pathlib import Path

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, run_folder
from rollbook.coordinator import step_log
from rollbook.errors import RollbookError
from rollbook.policy.state_dict import Tensors
from rollbook.trainer.checkpoints import CHECKPOINT_ERRORS, checkpoint_weights, load_newest_checkpoint
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.redo import LoggedSteps

log = logging.getLogger(__name__)


def saved_weights(run: Path, step: int) -> Tensors | None:
    """Return the weights in the checkpoint of `step`, or None if there is no intact one."""
    if step not in run_folder.checkpoint_steps(run):
        return None
    try:
        return dict(checkpoint_weights(run_folder.checkpoint_path(run, step)).read())
    except CHECKPOINT_ERRORS as error:
        log.warning("The checkpoint of step %d cannot be read, so the step is redone: %s", step, error)
        return None


def check_log_reaches(run: Path, storage: Storage, step: int) -> None:
    """Raise if retention has deleted a batch that lies between `step` and the checkpoint before it."""
    saved_steps = run_folder.checkpoint_steps(run)
    start = max((saved_step for saved_step in saved_steps if saved_step < step), default=0)
    if (last_pruned := storage.read(step_log.last_pruned_step, step)) > start:
        raise RollbookError(
            f"Step {step} has no checkpoint, and cannot be redone, because buffer.keep_steps has deleted the batch of "
            f"step {last_pruned}. These steps have a checkpoint: {', '.join(map(str, saved_steps)) or 'none'}."
        )


def redone_weights(config: Config, run: Path, storage: Storage, step: int) -> Tensors:
    """Return the weights after `step`, on the CPU, by redoing the log from the newest checkpoint before it."""
    logged_steps = LoggedSteps(config, storage)
    with DistributedLearner(logged_steps.learner_config()) as learner:
        earlier_steps = [saved_step for saved_step in run_folder.checkpoint_steps(run) if saved_step < step]
        start = load_newest_checkpoint(learner, run, earlier_steps)
        if reason := logged_steps.reason_to_differ(start + 1):
            log.warning("The redone weights will differ from those that the run had, because %s.", reason)
        for redone_step in range(start + 1, step + 1):
            log.info("Redoing step %d/%d from the log.", redone_step, step)
            logged_steps.redo(learner, redone_step)
        return {name: tensor.cpu() for name, tensor in learner.weights().items()}
