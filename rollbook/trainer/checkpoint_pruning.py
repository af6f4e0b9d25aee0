"""Decide which checkpoints to keep, and how much of the training log they need."""

from rollbook.buffer.schema import OLDEST_CHECKPOINT
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, run_folder
from rollbook.coordinator import best_evaluation, evaluations, run_state
from rollbook.trainer.early_stopping import keeps_best
from rollbook.utils import atomic_io


def prune_checkpoints(config: Config, storage: Storage) -> None:
    """Delete all but the newest `trainer.keep_checkpoints` checkpoints, and those that are or may become the best.

    After a crash, an evaluated version may have no checkpoint. The checkpoint before it and the log then rebuild it.
    """
    steps = run_folder.checkpoint_steps(config.run_dir)
    if not steps:
        return

    kept = set(steps[-config.trainer.keep_checkpoints :])
    log_start = min(kept)
    if keeps_best(config):
        versions = list(storage.read(evaluations.schedule).checksums)  # One that ends meanwhile is in both reads.
        versions += [best.step for best in storage.read(best_evaluation.best_of_each_series, config.evaluation)]
        for version in versions:
            kept.add(checkpoint := max((step for step in steps if step <= version), default=0))
            if checkpoint < version:
                log_start = min(log_start, checkpoint)
    for step in set(steps) - kept:
        atomic_io.remove(run_folder.checkpoint_path(config.run_dir, step))
    storage.write(run_state.put, OLDEST_CHECKPOINT, log_start)
