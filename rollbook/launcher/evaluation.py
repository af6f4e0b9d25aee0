"""Evaluate a model or a checkpoint without training, for `rollbook eval`. Each evaluation gets its own small buffer."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.buffer.storages import SqliteStorage
from rollbook.config import Config
from rollbook.config.resume import resume_invariants
from rollbook.coordinator import base_weights, run_state
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.task_sampler import read_eval_datasets
from rollbook.errors import ConfigError, RollbookError
from rollbook.launcher import run_dir, starting_model, watching
from rollbook.launcher.process_setup import start_logging

if TYPE_CHECKING:
    from rollbook.sync.weights import WeightsRef

_SCORING_KEYS = ("explorer.workflow", "explorer.reward", "evaluation.reward", "evaluation.sets")
_AFTER_EVERY_STEP = 2**31 - 1


def evaluate(config: Config, checkpoint: Path | None) -> Path:
    """Evaluate on the held-out tasks, and return the SQLite file that holds the records and the metrics."""
    if not (datasets := read_eval_datasets(config)):
        raise ConfigError("There is nothing to evaluate on. Set tasks.eval_path or evaluation.sets.")
    with starting_model.temporary(config) as loadable_config:
        return _evaluate(loadable_config, checkpoint, datasets)


def _evaluate(config: Config, checkpoint: Path | None, datasets: Sequence[TaskDataset]) -> Path:
    weights = _checkpoint_weights(config, checkpoint) if checkpoint else None
    run_dir.make_folder(config)
    start_logging(config, "eval")
    buffer_file = _create_buffer_file(config.run_dir / "evals")
    with (
        _on_local_disk(buffer_file) as local_file,
        closing(SqliteStorage(local_file)) as storage,
        Worker(storage, "explorer", RunLimits(1, 1), {}) as worker,
        watching.watch(local_file, config.model.path, worker.stopping),
    ):
        if config.purpose == "rollouts":
            run = checkpoint.resolve().parent.parent if checkpoint else config.run_dir
            asyncio.run(_evaluate_rollouts(config, worker, datasets, weights, _lowest_rewards(config, run, weights)))
        else:
            _evaluate_loss(config, worker, datasets, weights)
    return buffer_file


@contextmanager
def _on_local_disk(buffer_file: Path) -> Iterator[Path]:
    """Yield a file to build the buffer in, since run_dir may be on a network file system. Failures are kept too."""
    with tempfile.TemporaryDirectory() as folder:
        local_file = Path(folder, buffer_file.name)
        local_file.touch()
        try:
            yield local_file
        finally:
            shutil.copyfile(local_file, buffer_file)


def _lowest_rewards(config: Config, run: Path, weights: "WeightsRef | None") -> dict[str, float]:
    """Return the lowest rewards in the run's earlier evaluations, if the run scored its held-out tasks the same way.

    An episode without a reward counts as the lowest reward so far, so these make the result match the run's own.
    """
    from rollbook.explorer.evaluation import lowest_rewards_before

    try:
        with run_dir.open_readonly(str(run)) as storage:
            stored = storage.read(run_state.get, "explorer_settings") or {}
            current = resume_invariants(config, "explorer")
            if any(stored.get(key) != current[key] for key in _SCORING_KEYS):
                return {}
            if weights:
                version = weights.version
            else:
                version = 0 if stored.get("model.path") == current["model.path"] else _AFTER_EVERY_STEP
            return storage.read(lowest_rewards_before, version)
    except RollbookError:  # There is no run, or only its checkpoint was copied here.
        return {}


async def _evaluate_rollouts(
    config: Config,
    worker: Worker,
    datasets: Sequence[TaskDataset],
    weights: "WeightsRef | None",
    lowest_rewards: dict[str, float],
) -> None:
    from rollbook import engines
    from rollbook.explorer import evaluation
    from rollbook.explorer.engine_manager import watchdog
    from rollbook.explorer.rollout import RolloutRunner

    async with engines.open_engine(config) as engine, watchdog(engine, config):
        if weights:
            await engine.load(weights)
        runner = RolloutRunner(config, engine)
        await evaluation.evaluate(config, worker, runner, datasets, engine.version, lowest_rewards)


def _evaluate_loss(
    config: Config, worker: Worker, datasets: Sequence[TaskDataset], weights: "WeightsRef | None"
) -> None:
    from rollbook.policy.state_dict import copy_into
    from rollbook.trainer import evaluation
    from rollbook.trainer.distributed import DistributedLearner

    with DistributedLearner(config, alone=True) as learner:
        if weights:
            copy_into(learner.policy.module, dict(weights.read()))
        evaluation.evaluate_if_due(config, worker, learner, datasets, weights.version if weights else 0, final=True)


def _checkpoint_weights(config: Config, checkpoint: Path) -> "WeightsRef":
    """Return a checkpoint's weights, after checking that it was trained from the configured model."""
    from rollbook.trainer.checkpoints import CHECKPOINT_ERRORS, checkpoint_weights

    trained_model = (run_dir.saved_settings(str(checkpoint.resolve().parent.parent)) or {}).get("model", {})
    for key, value in config.model.model_dump(mode="json", include={"path", "lora"}).items():
        if trained_model.get(key, value) != value:
            setting = f"model.{key}={json.dumps(trained_model[key])}"
            raise ConfigError(f"{checkpoint} was trained with {setting}. Set that here too.")
    try:
        base_weights.check_checkpoint(config, checkpoint)
        return checkpoint_weights(checkpoint.resolve())
    except ConfigError:  # It is a ValueError, so CHECKPOINT_ERRORS would catch it.
        raise
    except CHECKPOINT_ERRORS as error:
        raise ConfigError(
            f"{checkpoint} is not a complete checkpoint ({error}). Name a folder such as RUN/checkpoints/step-000030. "
            "To evaluate the latest weights of a run, set model.path=RUN instead."
        ) from error


def _create_buffer_file(folder: Path) -> Path:
    """Create the first of 001.db, 002.db and so on that does not exist. Concurrent evaluations get different files."""
    folder.mkdir(exist_ok=True)
    number = 1
    while True:
        path = folder / f"{number:03d}.db"
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            number += 1
