"""`rollbook save`: write the weights of any step as a model folder. The run is only read, so it may be in progress."""

import json
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, run_folder
from rollbook.config.loader import make_config
from rollbook.config.resume import with_step_settings
from rollbook.config.schema import EvaluationConfig
from rollbook.coordinator import base_weights, best_evaluation, run_state, setting_changes, step_log
from rollbook.errors import ConfigError
from rollbook.launcher import run_dir
from rollbook.launcher.local import free_port, torchrun_variables
from rollbook.trainer.model_card import write_model_card
from rollbook.utils.atomic_io import atomic_path

log = logging.getLogger("rollbook")

ADAPTER_FILE = "adapter_config.json"
# These say where the base model is and how to save, or where to redo steps.
SAVE_KEYS = (
    "model.path",
    "model.dtype",
    "model.lora.merge",
    "model.trust_remote_code",
    "trainer.device",
    "trainer.micro_batch_tokens",
    "launcher.ranks",
)


def save_model(
    source: Path,
    folder: Path,
    step: int | None = None,
    best: bool = False,
    merge: bool = False,
    overrides: Sequence[str] = (),
) -> str:
    """Write a run's, a checkpoint's or an adapter's weights to `folder`, and return a description of them."""
    source, folder = Path(os.path.abspath(source)), Path(os.path.abspath(folder))
    for override in overrides:
        if (key := override.partition("=")[0]) not in SAVE_KEYS:
            raise ConfigError(f"save cannot set '{key}'. It accepts: {', '.join(SAVE_KEYS)}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(".")):
        raise ConfigError(f"{folder} exists already, and nothing is overwritten. Name a new folder.")
    run = run_of_checkpoint(source) or source
    if (best and step is not None) or ((best or step is not None) and (run != source or is_adapter(source))):
        raise ConfigError("Choose the weights in one way: with --step, with --best, or by naming their folder.")
    if is_adapter(source):
        return _merge_adapter(source, folder, overrides)
    if (settings := run_folder.read_run_settings(run)) is None:
        raise ConfigError(
            f"{run} holds no run. Name a run's folder, a checkpoint inside one, or a LoRA adapter's folder."
        )
    if merge and settings["model"]["lora"] is not None:
        overrides = [*overrides, "model.lora.merge=true"]
    with run_dir.open_readonly(str(run)) as storage:
        if run != source:
            step = run_folder.checkpoint_step(source.resolve())
        step, description = _choose_step(storage, settings, step, best)
        with atomic_path(folder, overwrite=False) as partial:
            _write_step(run, storage, settings, step, overrides, partial)
            write_model_card(partial, settings, storage, step)
    return description


def is_adapter(path: Path) -> bool:
    return (path / ADAPTER_FILE).is_file() and not (path / "config.json").is_file()


def run_of_checkpoint(path: Path) -> Path | None:
    """Return the folder of the run that a checkpoint belongs to, or None if `path` is not a checkpoint."""
    is_checkpoint = (path / "manifest.json").is_file() and (path / "weights-0.safetensors").is_file()
    if not is_checkpoint:
        return None
    for spelling in (path, path.resolve()):  # Either `checkpoints/` or the path itself may be a link.
        if run_folder.is_written_by_rollbook(spelling.parent.parent / run_folder.CONFIG_FILE):
            return spelling.parent.parent
    raise ConfigError(
        f"{path} is a checkpoint outside its run's folder. Its run's config says which model it was trained from, so "
        "name it there, or move it with `rollbook save`."
    )


def _choose_step(storage: Storage, settings: dict[str, Any], step: int | None, best: bool) -> tuple[int, str]:
    last_step = storage.read(run_state.last_step)
    if best:
        if not (evaluation := storage.read(best_evaluation.best, EvaluationConfig(**settings["evaluation"]))):
            raise ConfigError("This run has no evaluation with a result, so no step is the best. Use --step.")
        return evaluation.step, f"the weights of the best evaluation ({evaluation})"
    if step is None and not last_step:
        raise ConfigError("This run has not trained a step yet.")
    if step is not None and step > last_step:
        raise ConfigError(f"This run has trained only {last_step:,} step(s), so it has no step {step:,}.")
    step = last_step if step is None else step
    return step, f"the weights after step {step:,}"


def _write_step(
    run: Path, storage: Storage, settings: dict[str, Any], step: int, overrides: Sequence[str], folder: Path
) -> None:
    """Write the weights after `step`: those of its checkpoint if that is intact, and otherwise by redoing the log."""
    import torch

    from rollbook.policy.export import write_model
    from rollbook.trainer import rebuild

    history = storage.read(setting_changes.history)
    model = settings["model"] | {"dtype": _trained_dtype(storage, settings, step)}
    if "model.chat_template" in (logged := history.at(step)):
        model["chat_template"] = logged["model.chat_template"]
    with tempfile.TemporaryDirectory() as scratch:  # It stands in for run_dir, so that nothing is written there.
        # Only a step that is redone needs the algorithm, and none needs the rest of the user's code.
        used = {"run_dir": scratch, "seed": settings["seed"], "model": model, "sync": {"take_turns": False}}
        config = make_config(used, overrides)
        _check_base_weights(config, history.current)
        dtype = getattr(torch, model["dtype"] if config.model.dtype == "auto" else config.model.dtype)
        weights = rebuild.saved_weights(run, step) if step else None
        if step and weights is None:
            used["trainer"] = with_step_settings(settings["trainer"], history.current)
            used["launcher"] = {"ranks": settings["launcher"]["ranks"]}
            as_trained = [override for override in overrides if not override.startswith("model.dtype=")]
            redo_config = make_config(used, as_trained)
            rebuild.check_log_reaches(run, storage, step)
            with _other_ranks(redo_config):
                weights = rebuild.redone_weights(redo_config, run, storage, step)
        write_model(config, dtype, weights, folder)


def _trained_dtype(storage: Storage, settings: dict[str, Any], step: int) -> str:
    """Return the precision that a step computed in. With `model.dtype: auto`, this machine might choose another."""
    bits = storage.read(step_log.metrics_of, max(step, 1)).get(step_log.DTYPE_BITS)
    is_bfloat16 = bits == 16 if bits else settings["model"]["dtype"] == "bfloat16"
    return "bfloat16" if is_bfloat16 else "float32"


def _check_base_weights(config: Config, stored: setting_changes.Settings) -> None:
    """Reject a base model other than the run's. A `model.path` that names a copy of it elsewhere is fine."""
    setting_changes.check_weights_unchanged(
        {**stored, "model.path": config.model.path},
        {"model.path": config.model.path, **base_weights.fingerprints_for(config, "explorer")},
    )


@contextmanager
def _other_ranks(config: Config) -> Iterator[None]:
    """Start the trainer's other ranks here, with this process as rank 0. The run's number of ranks rounds alike."""
    size, master = config.launcher.ranks, ("127.0.0.1", free_port("127.0.0.1"))
    variables = [torchrun_variables(rank, size, rank, master) for rank in range(size)]
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=_run_rank, args=(config, of_rank), daemon=True) for of_rank in variables[1:]]
    environment = os.environ.copy()
    os.environ.update(variables[0])
    try:
        if size > 1:
            from rollbook.policy.loader import choose_device

            choose_device(config.trainer.device, size - 1)  # Rank 0 would wait long for a rank that has no GPU.
        for rank in ranks:
            rank.start()
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        for rank in ranks:
            if rank.pid:
                rank.kill()
                rank.join()


def _run_rank(config: Config, variables: dict[str, str]) -> None:
    from rollbook.trainer.distributed import worker_loop

    os.environ.update(variables)
    worker_loop(config)


def _merge_adapter(adapter: Path, folder: Path, overrides: Sequence[str]) -> str:
    from rollbook.policy.adapter_merging import merge_adapter

    try:
        base = json.loads((adapter / ADAPTER_FILE).read_bytes())["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{adapter / ADAPTER_FILE} does not name the adapter's base model.") from error
    model = make_config({"run_dir": str(folder), "model": {"path": base}}, overrides).model
    with atomic_path(folder, overwrite=False) as partial:
        merge_adapter(adapter, model, partial)
    return f"{model.path} with the adapter merged into it"
