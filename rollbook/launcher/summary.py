"""The summary that a run prints when it ends, and the commands that Rollbook suggests to run next."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import batches, best_evaluation, run_state, setting_changes
from rollbook.explorer.evaluation_metrics import describe_metrics
from rollbook.trainer.early_stopping import keeps_best
from rollbook.trainer.model_card import write_model_card

_QUERY = "SELECT policy_version, prompt, response, finish_reason, reward FROM experiences ORDER BY id DESC LIMIT 5"
_STANDARD_METRIC = re.compile(  # Every other evaluation metric gets a line of its own.
    r"^eval/loss$|/(reward|reward_se|reward_finished|lowest_reward|relative_rewards|pass@\d+"
    r"|episodes|judged|truncated|failed|declined|response_tokens|entropy)$"
)


def print_summary(config: Config, storage: Storage) -> None:
    folder = relative_to_cwd(config.run_dir)
    lines = [f"Steps trained: {storage.read(run_state.last_step)}", *_evaluation_lines(config, storage)]
    if drop_counts := storage.read(batches.drop_counts):
        drops = ", ".join(f"{count} by {reason}" for reason, count in drop_counts.items())
        lines.append(f"Groups dropped before training: {drops}")
    with storage.query("SELECT count(*) FROM failures") as (_, rows):
        if failures := next(iter(rows))[0]:
            lines.append(f"Episodes that failed: {failures}; see the `failures` view")
    if (config.run_dir / "model").exists():
        lines.append(f"Model: {folder / 'model'}")
    if keeps_best(config) and (best := storage.read(best_evaluation.best, config.evaluation)):
        lines.append(f"Best: {best}. To save it: {rollbook_command('save', folder)} FOLDER --best")
    lines.append(f'Try: {rollbook_command("sql", folder)} "{_QUERY}"')
    print("", *lines, sep="\n")


def update_model_card(config: Config, storage: Storage) -> None:
    """Add the last evaluation to the card of a finished run's model. It ends after the trainer has saved the model."""
    finished, folder = storage.read(run_state.get, run_state.FINISHED), config.run_dir / "model"
    if finished and folder.is_dir():
        write_model_card(folder, config.model_dump(mode="json"), storage, finished["step"])


def how_to_save(config: Config) -> str:
    return f"To get its model as it is now: {rollbook_command('save', relative_to_cwd(config.run_dir))} FOLDER"


def rollbook_command(subcommand: str, path: Path) -> str:
    """Return a command that the user can paste. It names `rollbook` by its path if its environment is not active."""
    script = Path(sys.executable).with_name("rollbook")
    on_path = str(script.parent) in os.environ.get("PATH", "").split(os.pathsep)
    program = "rollbook" if on_path or not script.exists() else str(relative_to_cwd(script))
    return shlex.join([program, subcommand, str(path)])


def relative_to_cwd(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _evaluation_lines(config: Config, storage: Storage) -> Iterator[str]:
    """Describe the run's first evaluation and its last one."""
    by_step: dict[int, dict[str, float]] = {}
    with storage.query("SELECT step, name, value FROM metrics WHERE name LIKE 'eval/%'") as (_, rows):
        for step, name, value in rows:
            by_step.setdefault(step, {})[name] = value
    for step in sorted({min(by_step), max(by_step)}) if by_step else ():
        metrics = by_step[step]
        when = f"after step {step}" if step else "before training"
        if "eval/loss" in metrics:
            yield f"Held-out loss {when}: {metrics['eval/loss']:.4f}"
        else:
            yield f"Held-out reward {when}: {describe_metrics(metrics)}"
            for task_set in config.evaluation.sets:
                prefix = f"eval/{task_set.name}"
                if f"{prefix}/judged" in metrics:
                    yield f"  {prefix}/reward: {describe_metrics(metrics, prefix)}"
        yield from (f"  {name}: {value:.3f}" for name, value in metrics.items() if not _STANDARD_METRIC.search(name))
    yield from storage.read(setting_changes.comparison_warnings, list(by_step))
