"""Checkpoints. `checkpoints/step-N/` holds each rank's rows of the weights and the optimizer's state, as safetensors.

A tensor is the concatenation of its shards from all ranks' files, so any number of ranks can resume from a checkpoint.
"""

import json
import logging
from pathlib import Path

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
CHECKPOINT_ERRORS = (WeightLoadError, OSError, ValueError, LookupError, TypeError)  # from reading a damaged checkpoint


class Checkpoints:
    def __init__(self, config: Config, worker: Worker, learner: DistributedLearner) -> None:
        self._config, self._worker, self._learner = config, worker, learner
        self._saved_step = 0
        atomic_io.remove_partial_files(run_folder.checkpoints_folder(config.run_dir))

    def save(self, step: int) -> None:
        """Write a checkpoint of `step`. Older checkpoints are deleted only once it is complete and on disk."""
        if step == self._saved_step:
            return
        run_dir, storage = self._config.run_dir, self._worker.storage
        self._worker.status = f"saving step {step}"
        storage.save(run_dir / "book.db")  # This comes first, so that the log is never behind a checkpoint.
        with atomic_io.atomic_path(run_folder.checkpoint_path(run_dir, step)) as folder:
            folder.mkdir()
            weights, optimizer = zip(*self._learner.call_all(_save_shards, folder), strict=True)
            manifest = {"format": FORMAT, "weights": weights, "optimizer": optimizer}  # a checksum for each rank
            settings = storage.read(run_state.get, "trainer_settings") or {}
            manifest["base_weights"] = settings.get("model.weights")  # It must never be loaded onto other weights.
            (folder / "manifest.json").write_text(json.dumps(manifest))
        self._saved_step = step
        steps, keep = run_folder.checkpoint_steps(run_dir), self._config.trainer.keep_checkpoints
        for old_step in steps[:-keep]:
            atomic_io.remove(run_folder.checkpoint_path(run_dir, old_step))
        storage.write(run_state.put, OLDEST_CHECKPOINT, steps[-keep:][0])

    def restore(self) -> int:
        """Load the newest intact checkpoint and return its step. Without one, keep the base model and return 0."""
        for step in reversed(run_folder.checkpoint_steps(self._config.run_dir)):
            folder = run_folder.checkpoint_path(self._config.run_dir, step)
            try:
                weight_files, optimizer_files = verified_files(folder, "weights"), verified_files(folder, "optimizer")
            except CHECKPOINT_ERRORS as error:
                log.warning("An earlier state is used, since the checkpoint of step %d is damaged: %s", step, error)
                continue
            self._learner.call_on_gpu(_load_shards, list(weight_files), list(optimizer_files))
            self._saved_step = step
            return step
        return 0


def checkpoint_weights(folder: Path) -> WeightsRef:
    return WeightsRef(run_folder.checkpoint_step(folder), verified_files(folder, "weights"))


def verified_files(folder: Path, kind: str) -> dict[str, str | int]:
    """Verify a checkpoint's `weights` or `optimizer` files, and return their checksums by path."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if manifest["format"] > FORMAT:
        raise StorageError(f"{folder} has format {manifest['format']}, from a later release. Upgrade Rollbook.")
    checksums = {str(_shard_path(folder, kind, rank)): checksum for rank, checksum in enumerate(manifest[kind])}
    for path, checksum in checksums.items():
        read_tensors(Path(path), checksum)
    return checksums


def _shard_path(folder: Path, kind: str, rank: int) -> Path:
    return folder / f"{kind}-{rank}.safetensors"


def _save_shards(learner: Learner, folder: Path) -> list[tuple[str, str]]:
    """Write this rank's two files, and return all ranks' checksums. The value head goes with the optimizer's state."""
    rank = learner.dist.rank
    state: dict[str, torch.Tensor] = {}
    for name, parameter in learner.parameters.items():
        state |= {f"{name}:{key}": tensor for key, tensor in learner.optimizer.state[parameter].items()}
    state |= {f"{name}:data": parameter for name, parameter in learner.value_parameters.items()}
    weights = write_tensors(_local_shards(learner.full_precision_weights(), rank), _shard_path(folder, "weights", rank))
    optimizer = write_tensors(_local_shards(state, rank), _shard_path(folder, "optimizer", rank))
    return learner.dist.all_gather_object((weights, optimizer))


def _local_shards(tensors: dict[str, torch.Tensor], rank: int) -> Tensors:
    """Return this rank's rows of each DTensor. Unsharded tensors go only in rank 0's file."""
    shards = {name: tensor.to_local() for name, tensor in tensors.items() if hasattr(tensor, "to_local")}
    return tensors | shards if rank == 0 else {name: shard for name, shard in shards.items() if len(shard)}


@torch.no_grad()
def _load_shards(learner: Learner, weight_files: list[str], optimizer_files: list[str]) -> None:
    def local_rows(tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if not learner.dist.is_sharded:
            return tensor
        from rollbook.trainer.fsdp import shard_like  # FSDP is slow to import.

        return shard_like(tensor, target)

    targets, shapes = learner.full_precision_weights(), {}
    for name, tensor in merge_shards([read_tensors(Path(path)) for path in weight_files]):
        shapes[name] = tensor.shape
        if name in targets and targets[name].shape == tensor.shape:
            targets[name].copy_(local_rows(tensor, targets[name]))
    check_shapes(targets, shapes)
    learner.round_masters()
    for stored_name, tensor in merge_shards([read_tensors(Path(path)) for path in optimizer_files]):
        name, _, key = stored_name.rpartition(":")
        parameter = learner.parameters[name]
        if key == "data":
            parameter.copy_(local_rows(tensor, parameter))
        else:
            learner.optimizer.restore(parameter, key, tensor if key == "step" else local_rows(tensor, parameter))
