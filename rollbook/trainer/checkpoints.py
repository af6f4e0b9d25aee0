"""Checkpoints: `checkpoints/step-N/` holds the weights, the trainer's own state and their checksums. No pickle."""

import json
import logging
from pathlib import Path
from typing import Any

from rollbook import files
from rollbook.buffer.control import state
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.errors import StorageError
from rollbook.sync.weights import DamagedWeights, Weights, checksum, read_tensors, write_tensors, write_weights
from rollbook.trainer.learner import Learner

log = logging.getLogger(__name__)

FORMAT = 1


class Checkpoints:
    def __init__(self, config: Config, worker: Worker, learner: Learner) -> None:
        self._config, self._worker, self._learner = config, worker, learner
        self._folder = config.run_dir / "checkpoints"
        self._saved = 0
        files.sweep(self._folder)

    def save(self, step: int) -> None:
        """Older checkpoints go only when this one is whole and on the disk."""
        if step == self._saved:
            return
        self._worker.doing = f"saving step {step}"
        self._worker.storage.save(self._config.run_dir / "book.db")  # first: the log is never behind a checkpoint
        learner, names = self._learner, list(self._learner.parameters)
        moments = learner.optimizer.state_dict()["state"]
        flat = {f"{names[index]}:{kind}": value for index, own in moments.items() for kind, value in own.items()}
        flat |= {f"{name}:data": each for name, each in learner.head.items()}
        with files.atomic(self._path(step)) as partial:
            partial.mkdir()
            manifest = {
                "format": FORMAT,
                "weights": write_weights(learner.policy.module, partial / "weights.safetensors"),
                "optimizer": write_tensors(flat, partial / "optimizer.safetensors"),
            }
            (partial / "manifest.json").write_text(json.dumps(manifest))
        self._saved, steps, keep = step, self._steps(), self._config.trainer.keep_checkpoints
        for old in steps[:-keep]:
            files.remove(self._path(old))
        self._worker.storage.write(state.put, state.OLDEST_CHECKPOINT, steps[-keep:][0])

    def restore(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 for the base model."""
        for step in reversed(self._steps()):
            try:
                self._load(step)
            except (DamagedWeights, OSError, ValueError, KeyError) as error:
                log.warning("the checkpoint of step %d is damaged (%s), so an earlier one is used", step, error)
                continue
            self._saved = step
            return step
        return 0

    def _load(self, step: int) -> None:
        folder, learner = self._path(step), self._learner
        weights, manifest = open_checkpoint(folder)
        flat = read_tensors(folder / "optimizer.safetensors")
        if checksum(flat) != manifest["optimizer"]:
            raise DamagedWeights("the checksum of its optimizer state does not match")
        weights.copy_to(learner.policy.module)
        for name, parameter in learner.head.items():
            parameter.data.copy_(flat.pop(f"{name}:data"))
        saved, index = learner.optimizer.state_dict(), {name: at for at, name in enumerate(learner.parameters)}
        for key, value in flat.items():
            name, _, kind = key.rpartition(":")
            saved["state"].setdefault(index[name], {})[kind] = value.clone()  # off the file, which will be deleted
        learner.optimizer.load_state_dict(saved)

    def _steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"


def open_checkpoint(folder: Path) -> tuple[Weights, dict[str, Any]]:
    """Its weights, checked, and its manifest."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    if manifest["format"] > FORMAT:
        raise StorageError(f"{folder} has format {manifest['format']}, from a later release. Upgrade Rollbook.")
    return Weights(
        folder / "weights.safetensors", int(folder.name.removeprefix("step-")), manifest["weights"]
    ), manifest
