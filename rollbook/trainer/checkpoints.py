"""Checkpoints: `checkpoints/step-N/` holds each rank's rows of the weights and of the optimizer's state. No pickle.

A tensor is its pieces from all the files, joined in order, so any number of ranks can resume from them.
"""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from rollbook.buffer.schema import OLDEST_CHECKPOINT
from rollbook.config import Config, run_folder
from rollbook.coordinator import run_state
from rollbook.coordinator.workers import Worker
from rollbook.errors import StorageError
from rollbook.policy.state_dict import Tensors, WeightLoadError, check_shapes, read_tensors, write_tensors
from rollbook.sync.weights import WeightsRef, merge_shards
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.learner import Learner
from rollbook.utils import atomic_io

log = logging.getLogger(__name__)

FORMAT = 2  # Format 1 differs only in its checksums, which are integers.
CHECKPOINT_ERRORS = (WeightLoadError, OSError, ValueError, LookupError, TypeError)  # what `verified` raises


class Checkpoints:
    def __init__(self, config: Config, worker: Worker, team: DistributedLearner) -> None:
        self._config, self._worker, self._team = config, worker, team
        self._saved = 0
        atomic_io.remove_partial_files(run_folder.checkpoints_folder(config.run_dir))

    def save(self, step: int) -> None:
        """Older checkpoints go only when this one is whole and on the disk."""
        if step == self._saved:
            return
        self._worker.doing = f"saving step {step}"
        self._worker.storage.save(self._config.run_dir / "book.db")  # first: the log is never behind a checkpoint
        with atomic_io.atomic_path(self._path(step)) as partial:
            partial.mkdir()
            weights, optimizer = zip(*self._team.run(_write, partial), strict=True)
            manifest = {"format": FORMAT, "weights": weights, "optimizer": optimizer}  # a checksum for each rank
            pinned = self._worker.storage.read(run_state.get, "trainer_settings") or {}
            manifest["base_weights"] = pinned.get("model.weights")  # so that it is never loaded onto other ones
            (partial / "manifest.json").write_text(json.dumps(manifest))
        self._saved, steps, keep = step, self._steps(), self._config.trainer.keep_checkpoints
        for old in steps[:-keep]:
            atomic_io.remove(self._path(old))
        self._worker.storage.write(run_state.put, OLDEST_CHECKPOINT, steps[-keep:][0])

    def restore(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 for the base model."""
        for step in reversed(self._steps()):
            try:
                paths = [list(verified(self._path(step), kind)) for kind in ("weights", "optimizer")]
            except CHECKPOINT_ERRORS as error:
                log.warning("the checkpoint of step %d is damaged (%s), so an earlier one is used", step, error)
                continue
            self._team.work(_read, *paths)
            self._saved = step
            return step
        return 0

    def _steps(self) -> list[int]:
        return run_folder.checkpoint_steps(self._config.run_dir)

    def _path(self, step: int) -> Path:
        return run_folder.checkpoint_path(self._config.run_dir, step)


def checkpoint_weights(folder: Path) -> WeightsRef:
    return WeightsRef(run_folder.checkpoint_step(folder), verified(folder, "weights"))


def verified(folder: Path, kind: str) -> dict[str, str | int]:
    """The paths of a checkpoint's files of one kind, with their checksums."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if manifest["format"] > FORMAT:
        raise StorageError(f"{folder} has format {manifest['format']}, from a later release. Upgrade Rollbook.")
    found = {str(_file(folder, kind, rank)): checksum for rank, checksum in enumerate(manifest[kind])}
    for path, checksum in found.items():
        read_tensors(Path(path), checksum)
    return found


def _file(folder: Path, kind: str, rank: int) -> Path:
    return folder / f"{kind}-{rank}.safetensors"


def _write(learner: Learner, folder: Path) -> list[tuple[str, str]]:
    rank, moments = learner.ranks.rank, learner.optimizer.state
    own = {f"{name}:{kind}": value for name, p in learner.parameters.items() for kind, value in moments[p].items()}
    own |= {f"{name}:data": each for name, each in learner.head.items()}
    weights = write_tensors(_rows(learner.full_precision_weights(), rank), _file(folder, "weights", rank))
    return learner.ranks.gather((weights, write_tensors(_rows(own, rank), _file(folder, "optimizer", rank))))


def _rows(tensors: dict[str, Any], rank: int) -> Tensors:
    """What is not sharded goes in rank 0's file alone."""
    local = {name: each.to_local() for name, each in tensors.items() if hasattr(each, "to_local")}
    return {name: each for name, each in local.items() if len(each)} if rank else tensors | local


@torch.no_grad()
def _read(learner: Learner, weights: list[str], optimizer: list[str]) -> None:
    targets, shapes = learner.full_precision_weights(), {}
    for name, whole in merge_shards([read_tensors(Path(path)) for path in weights]):
        shapes[name] = whole.shape
        if name in targets and targets[name].shape == whole.shape:
            targets[name].copy_(_own_rows(whole, targets[name]))
    check_shapes(targets, shapes)
    learner.round_masters()
    for key, whole in merge_shards([read_tensors(Path(path)) for path in optimizer]):
        name, _, kind = key.rpartition(":")
        parameter = learner.parameters[name]
        own = whole if kind == "step" else _own_rows(whole, parameter)
        if kind == "data":
            parameter.copy_(own)
        else:
            learner.optimizer.restore(parameter, kind, own)


def _own_rows(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if not hasattr(like, "to_local"):
        return whole
    from rollbook.trainer.fsdp import split_like

    return split_like(whole, like)
