"""Checkpoints. `checkpoints/step-N/` holds each rank's rows of the weights and the optimizer's state, as safetensors.

A tensor is the concatenation of its shards from all ranks' files, so any number of ranks can resume from a checkpoint.
Training pauses only while each rank copies its shards to host memory. Threads then write them into a hidden folder,
which gets its name once all of it is on disk. torch.distributed.checkpoint is not used, since its metadata is a pickle.
"""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self

import torch

from rollbook.config import Config, run_folder
from rollbook.coordinator import run_state
from rollbook.coordinator.workers import Worker
from rollbook.errors import StorageError
from rollbook.policy import sharded_loading
from rollbook.policy.state_dict import Tensors, WeightLoadError, check_shapes, read_tensors, write_tensors
from rollbook.sync.weights import CPU, WeightsRef, read_shards
from rollbook.trainer.checkpoint_pruning import prune_checkpoints
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.learner import Learner
from rollbook.utils import atomic_io, host_memory
from rollbook.utils.background import in_background

log = logging.getLogger(__name__)

FORMAT = 2  # Format 1 differs only in its checksums, which are integers.
CHECKPOINT_ERRORS = (WeightLoadError, OSError, ValueError, LookupError, TypeError)  # from reading a damaged checkpoint

FileChecksums = dict[str, str | int]  # by path, in rank order
RankChecksums = dict[str, str]  # of one rank's `weights` and `optimizer` files


class Checkpoints:
    """Saves and restores a run's checkpoints. Leaving its `with` block waits for a save in progress."""

    def __init__(self, config: Config, worker: Worker, learner: DistributedLearner) -> None:
        self._config, self._worker, self._learner = config, worker, learner
        self._saved_step = 0
        self._saving: Future[None] | None = None
        atomic_io.remove_partial_files(run_folder.checkpoints_folder(config.run_dir))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with (
            contextlib.suppress(Exception) if error_type else contextlib.nullcontext()
        ):  # The first error is the cause.
            self.wait()

    def save(self, step: int) -> None:
        """Write a checkpoint of `step`, and return once it is on disk."""
        self._start(step, then=lambda: None, may_copy=False)
        self.wait()

    def start_saving(self, step: int, then: Callable[[], None] = lambda: None) -> None:
        """Take a checkpoint of `step` once any earlier one is complete. A thread writes it, and then calls `then`."""
        self._start(step, then, may_copy=True)

    def _start(self, step: int, then: Callable[[], None], may_copy: bool) -> None:
        if step == self._saved_step:
            return
        self._worker.status = f"saving step {step}"
        self.wait()
        run_dir = self._config.run_dir
        self._worker.storage.save(
            run_dir / "book.db"
        )  # This comes first, so that the log is never behind a checkpoint.
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(atomic_io.atomic_path(run_folder.checkpoint_path(run_dir, step)))
            folder.mkdir()
            shards = self._learner.call_all(_start_writing_shards, folder, may_copy)
            self._saving = in_background(self._complete, folder, shards, stack.pop_all(), then)
        self._saved_step = step

    def wait(self) -> None:
        """Wait for the save in progress, if any, and raise its error if it failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a background save that has failed. This does not wait for one in progress."""
        if self._saving and self._saving.done():
            self.wait()

    def restore(self) -> int:
        """Load the newest intact checkpoint and return its step. Without one, keep the base model and return 0."""
        run = self._config.run_dir
        self._saved_step = load_newest_checkpoint(self._learner, run, run_folder.checkpoint_steps(run))
        return self._saved_step

    def _complete(
        self,
        folder: Path,
        shards: Future[list[RankChecksums]],
        renaming: contextlib.ExitStack,
        then: Callable[[], None],
    ) -> None:
        """Give the folder its name once every rank has written its files. Only then are older checkpoints deleted."""
        storage = self._worker.storage
        with renaming:
            manifest: dict[str, object] = {"format": FORMAT}
            for kind in ("weights", "optimizer"):
                manifest[kind] = [checksums[kind] for checksums in shards.result()]
            settings = storage.read(run_state.get, "trainer_settings") or {}
            manifest["base_weights"] = settings.get("model.weights")  # It must never be loaded onto other weights.
            (folder / "manifest.json").write_text(json.dumps(manifest))
        prune_checkpoints(self._config, storage)
        then()


def load_newest_checkpoint(learner: DistributedLearner, run: Path, steps: Sequence[int]) -> int:
    """Load the weights and optimizer state of the last of `steps` that is intact, and return that step, or else 0.

    Only a checkpoint that fails its verification is skipped. After a later failure, the learner may hold a part of it.
    """
    for step in reversed(steps):
        try:
            files = _verify_on_all_ranks(learner, run_folder.checkpoint_path(run, step))
        except CHECKPOINT_ERRORS as error:
            log.warning("An earlier state is used, since the checkpoint of step %d is damaged: %s", step, error)
            continue
        try:
            learner.call_on_gpu(_load_shards, *files)
        except WeightLoadError as error:  # A run in progress deletes its older checkpoints.
            raise StorageError(f"The checkpoint of step {step} vanished while it was loading. Try again.") from error
        return step
    return 0


def checkpoint_weights(folder: Path) -> WeightsRef:
    return WeightsRef(run_folder.checkpoint_step(folder), verified_files(folder, "weights"))


def verified_files(folder: Path, kind: str) -> FileChecksums:
    """Verify a checkpoint's `weights` or `optimizer` files, and return their checksums."""
    checksums = _listed_files(folder, kind)
    for path, checksum in checksums.items():
        read_tensors(Path(path), checksum)
    return checksums


def _listed_files(folder: Path, kind: str) -> FileChecksums:
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if manifest["format"] > FORMAT:
        raise StorageError(f"{folder} has format {manifest['format']}, from a later release. Upgrade Rollbook.")
    return {str(_shard_path(folder, kind, rank)): checksum for rank, checksum in enumerate(manifest[kind])}


def _shard_path(folder: Path, kind: str, rank: int) -> Path:
    return folder / f"{kind}-{rank}.safetensors"


def _start_writing_shards(learner: Learner, folder: Path, may_copy: bool) -> Future[list[RankChecksums]]:
    """Start to write this rank's two files. The result is all ranks' checksums, once all of them have finished."""
    dist, files = learner.dist, _local_files(learner)
    if may_copy and _host_can_hold(files, dist):
        copies = {
            kind: {name: tensor.detach().to(CPU, copy=True) for name, tensor in tensors.items()}
            for kind, tensors in files.items()
        }
        outcome = in_background(_write_files, copies, folder, dist.rank)
    else:  # Training must wait, because the next step would change the tensors while they are being written.
        outcome = in_background(_write_files, files, folder, dist.rank)
        outcome.exception()
    return in_background(_collect_checksums, outcome, dist)


def _local_files(learner: Learner) -> dict[str, Tensors]:
    """Return the contents of this rank's two files. The value head goes with the optimizer's state."""
    state: dict[str, torch.Tensor] = {}
    for name, parameter in learner.parameters.items():
        state |= {f"{name}:{key}": tensor for key, tensor in learner.optimizer.state[parameter].items()}
    state |= {f"{name}:data": parameter for name, parameter in learner.value_parameters.items()}
    rank = learner.dist.rank
    return {"weights": _local_shards(learner.full_precision_weights(), rank), "optimizer": _local_shards(state, rank)}


def _local_shards(tensors: dict[str, torch.Tensor], rank: int) -> Tensors:
    """Return this rank's rows of each DTensor. Unsharded tensors go only in rank 0's file."""
    shards = {name: tensor.to_local() for name, tensor in tensors.items() if hasattr(tensor, "to_local")}
    return tensors | shards if rank == 0 else {name: shard for name, shard in shards.items() if len(shard)}


def _host_can_hold(files: dict[str, Tensors], dist: DistContext) -> bool:
    """Return whether copies of the shards of all the ranks on this machine fit in half of its available memory."""
    host, available = socket.gethostname(), host_memory.available_bytes()
    size = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values())
    sizes = dist.all_gather_object((host, size))
    return sum(rank_size for rank_host, rank_size in sizes if rank_host == host) <= available / 2


def _write_files(files: Mapping[str, Tensors], folder: Path, rank: int) -> RankChecksums:
    checksums = {}
    for kind, tensors in files.items():
        path = _shard_path(folder, kind, rank)
        checksums[kind] = write_tensors(tensors, path)
        with path.open("rb") as file:  # On a shared file system, rank 0 cannot flush what another machine has written.
            os.fsync(file.fileno())
    return checksums


def _collect_checksums(outcome: Future[RankChecksums], dist: DistContext) -> list[RankChecksums]:
    """Wait for every rank's files. A rank that has failed takes part too, so that the others learn why."""
    error = outcome.exception()
    outcomes = dist.all_gather_object((str(error), {}) if error else (None, outcome.result()), dist.checkpoint_group)
    for cause, _ in outcomes:
        if cause is not None:
            raise StorageError(f"A checkpoint could not be saved, and the earlier ones are kept. {cause}")
    return [checksums for _, checksums in outcomes]


def _verify_on_all_ranks(learner: DistributedLearner, folder: Path) -> tuple[list[str], list[str]]:
    """Verify a checkpoint, and return the paths of its weight files and of its optimizer files."""
    weights, optimizer = _listed_files(folder, "weights"), _listed_files(folder, "optimizer")
    if damage := learner.call_all(_find_damage, weights | optimizer):
        raise WeightLoadError(damage)
    return list(weights), list(optimizer)


def _find_damage(learner: Learner, checksums: FileChecksums) -> str | None:
    """Verify this rank's share of the files. Return the first problem that any rank has found."""
    damage = None
    try:
        for path in list(checksums)[learner.dist.rank :: learner.dist.world_size]:
            read_tensors(Path(path), checksums[path])
    except CHECKPOINT_ERRORS as error:
        damage = str(error)
    return next(filter(None, learner.dist.all_gather_object(damage)), None)


@torch.no_grad()
def _load_shards(learner: Learner, weight_files: list[str], optimizer_files: list[str]) -> None:
    targets, shapes = learner.full_precision_weights(), {}
    for name, pieces in read_shards(dict.fromkeys(weight_files)):
        shapes[name] = _joined_shape(pieces)
        if name in targets and targets[name].shape == shapes[name]:
            targets[name].copy_(_shard_for(targets[name], pieces, learner.dist))
    check_shapes(targets, shapes)
    learner.round_masters()
    for stored_name, pieces in read_shards(dict.fromkeys(optimizer_files)):
        name, _, key = stored_name.rpartition(":")
        parameter = learner.parameters[name]
        saved = pieces[0] if key == "step" else _shard_for(parameter, pieces, learner.dist)
        if key == "data":
            parameter.copy_(saved)
        else:
            learner.optimizer.restore(parameter, key, saved)


def _joined_shape(pieces: Sequence[torch.Tensor]) -> torch.Size:
    return pieces[0].shape if len(pieces) == 1 else torch.Size([sum(map(len, pieces)), *pieces[0].shape[1:]])


def _shard_for(target: torch.Tensor, pieces: list[torch.Tensor], dist: DistContext) -> torch.Tensor:
    """Join the stored pieces into a tensor like `target`. If that is sharded, only this rank's rows are read."""
    if not hasattr(target, "to_local"):
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    from rollbook.trainer.fsdp import shard_like  # FSDP is slow to import.

    rows, offset, parts = sharded_loading.rows_of_rank(len(target), dist.rank, dist.world_size), 0, []
    for piece in pieces:
        parts.append(piece[max(0, rows.start - offset) : max(0, rows.stop - offset)])
        offset += len(piece)
    return shard_like(torch.cat(parts), target)
