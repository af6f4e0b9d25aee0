"""`rollbook eval`: score a model or a checkpoint without training. Each evaluation gets a small buffer of its own."""

import asyncio
import itertools
import json
import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.buffer.storages import SqliteStorage
from rollbook.cli import formatting
from rollbook.config import Config, load_config
from rollbook.config.resume import resume_invariants
from rollbook.coordinator import base_weights, run_state
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.task_sampler import read_eval_datasets
from rollbook.errors import ConfigError, RollbookError
from rollbook.launcher import run_dir, summary
from rollbook.launcher.process_setup import start_logging

if TYPE_CHECKING:
    from rollbook.sync.weights import WeightsRef

_SCORING = ("explorer.workflow", "explorer.reward", "evaluation.reward", "evaluation.sets")


def evaluate(path: Path, overrides: Sequence[str], checkpoint: Path | None) -> None:
    config = load_config(path, overrides)
    if not (sets := read_eval_datasets(config)):
        raise ConfigError("There is nothing to evaluate on. Set tasks.eval_path or evaluation.sets.")
    weights = _weights(config, checkpoint) if checkpoint else None
    run_dir.make_folder(config)
    start_logging(config, "eval")
    book = _new_book(config.run_dir / "evals")
    with closing(SqliteStorage(book)) as storage, Worker(storage, "explorer", RunLimits(1, 1), {}) as worker:
        if config.purpose == "rollouts":
            run = checkpoint.resolve().parent.parent if checkpoint else config.run_dir
            asyncio.run(_generate(config, worker, sets, weights, _lowest_rewards(config, run, weights)))
        else:
            _measure(config, worker, sets, weights)
        with storage.query("SELECT name, value FROM metrics ORDER BY name") as (columns, rows):
            formatting.print_table(columns, rows)
    print(f'The records: {summary.command()} sql {shlex.quote(str(book))} "SELECT * FROM experiences"')


def _lowest_rewards(config: Config, run: Path, weights: "WeightsRef | None") -> dict[str, float]:
    """If the run scored its held-out tasks alike, episodes without a reward count here as they would in the run."""
    from rollbook.explorer.evaluation import lowest_rewards_before

    try:
        with run_dir.open_readonly(str(run)) as source:
            theirs, ours = source.read(run_state.get, "explorer_settings") or {}, resume_invariants(config, "explorer")
            if any(theirs.get(key) != ours[key] for key in _SCORING):
                return {}
            is_base_model = theirs.get("model.path") == ours["model.path"]
            return source.read(lowest_rewards_before, weights.version if weights else 0 if is_base_model else 2**31 - 1)
    except RollbookError:  # There is no run, or only its checkpoint has been brought here.
        return {}


async def _generate(
    config: Config, worker: Worker, sets: Sequence[TaskDataset], weights: "WeightsRef | None", earlier: dict[str, float]
) -> None:
    from rollbook import engines
    from rollbook.explorer import evaluation
    from rollbook.explorer.rollout import RolloutRunner
    from rollbook.explorer.watchdog import watchdog

    async with engines.open_engine(config) as engine, watchdog(engine, config):
        if weights:
            await engine.load(weights)
        await evaluation.evaluate(config, worker, RolloutRunner(config, engine), sets, engine.version, earlier)


def _measure(config: Config, worker: Worker, sets: Sequence[TaskDataset], weights: "WeightsRef | None") -> None:
    from rollbook.policy.state_dict import copy_into
    from rollbook.trainer import evaluation as held_out
    from rollbook.trainer.distributed import DistributedLearner

    with DistributedLearner(config, alone=True) as team:
        if weights:
            copy_into(team.policy.module, dict(weights.read()))
        held_out.evaluate(config, worker, team, sets, weights.version if weights else 0, final=True)


def _weights(config: Config, checkpoint: Path) -> "WeightsRef":
    from rollbook.trainer.checkpoints import CHECKPOINT_ERRORS, checkpoint_weights

    trained = (run_dir.settings_of(str(checkpoint.resolve().parent.parent)) or {}).get("model", {})
    for key, value in config.model.model_dump(mode="json", include={"path", "lora"}).items():
        if trained.get(key, value) != value:
            raise ConfigError(
                f"{checkpoint} was trained with model.{key}={json.dumps(trained[key])}. Set that here too."
            )
    try:
        base_weights.check_checkpoint(config, checkpoint)
        return checkpoint_weights(checkpoint.resolve())
    except ConfigError:  # It is a ValueError, which DAMAGE includes.
        raise
    except CHECKPOINT_ERRORS as error:
        raise ConfigError(
            f"{checkpoint} is no whole checkpoint ({error}). Name a folder such as RUN/checkpoints/step-000030; "
            "for a finished, merged model, set model.path=RUN/model."
        ) from error


def _new_book(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (book := folder / f"{number:03d}.db").touch(exist_ok=False)
        except FileExistsError:
            continue
        return book
    raise AssertionError
