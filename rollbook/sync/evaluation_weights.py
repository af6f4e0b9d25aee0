"""Keep each version that is due for evaluation in `eval_weights/`, so that training need not wait for it."""

import logging
from collections.abc import Callable
from pathlib import Path

from rollbook.config import Config
from rollbook.coordinator import evaluations
from rollbook.coordinator.workers import Worker
from rollbook.policy.state_dict import Tensors, write_tensors
from rollbook.sync.colocation import is_colocated
from rollbook.sync.weights import WeightsRef
from rollbook.utils import atomic_io

log = logging.getLogger(__name__)

MAX_WAITING = 8  # versions that wait to be evaluated. Each is a copy of the trainable weights on disk.


def evaluates_in_background(config: Config) -> bool:
    """Return whether explorers go on generating training rollouts during an evaluation."""
    return not config.sync.lockstep and not is_colocated(config)


def schedule_if_due(config: Config, worker: Worker, step: int, weights: Callable[[], Tensors]) -> bool:
    """Save the weights after `step` for the explorers, if they are due. Return whether they will be evaluated.

    The final version needs no call, because its published file stays.
    """
    if config.purpose != "rollouts" or not config.eval_sets():
        return False
    schedule = worker.storage.read(evaluations.schedule)
    if step in schedule.checksums:
        return True
    is_due = step % config.sync.interval == 0 and config.evaluation.is_due(step, schedule.last_due, final=False)
    # A finished run may be extended while its final version is only partly evaluated.
    if not is_due and not worker.storage.read(evaluations.progress, step):
        return False
    if step == 0 and not evaluates_in_background(config):
        return True  # Every explorer starts with the base model, and keeps it until it is evaluated.
    if is_due and len(schedule.checksums) >= MAX_WAITING:
        log.warning(
            "Version %d will not be evaluated, because %d earlier versions are still waiting. Raise evaluation.every, "
            "or add explorers.",
            step,
            len(schedule.checksums),
        )
        worker.storage.write(evaluations.add_to_schedule, step, None)
        return False
    worker.status = f"saving version {step} for its evaluation"
    atomic_io.remove_partial_files(_path(config, step).parent)
    with atomic_io.atomic_path(_path(config, step)) as partial:
        checksum = write_tensors(weights(), partial)
    worker.storage.write(evaluations.add_to_schedule, step, checksum)
    remove_evaluated(config, worker.storage.read(evaluations.schedule).evaluated)
    return True


def saved_weights(config: Config, version: int, checksum: str) -> WeightsRef:
    return WeightsRef(version, {str(_path(config, version)): checksum})


def is_saved(config: Config, version: int) -> bool:
    """Return whether this machine sees a version's file. With `sync.method: nccl`, it may not share `run_dir`."""
    return _path(config, version).exists()


def remove_evaluated(config: Config, evaluated: int | None) -> None:
    """Delete the weights of the versions up to `evaluated`."""
    for path in _path(config, 0).parent.glob("[0-9]*.safetensors"):
        if evaluated is not None and int(path.stem) <= evaluated:
            path.unlink(missing_ok=True)


def _path(config: Config, version: int) -> Path:
    return config.run_dir / "eval_weights" / f"{version:06d}.safetensors"
