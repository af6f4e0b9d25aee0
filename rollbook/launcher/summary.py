"""What a run prints at its end."""

import os
import re
import shlex
import sys
from pathlib import Path

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import batches, run_state
from rollbook.explorer import evaluation

EXAMPLE = "SELECT policy_version, prompt, response, finish_reason, reward FROM experiences ORDER BY id DESC LIMIT 5"
_NOT_SHOWN = re.compile(
    r"^eval/loss$|/(reward|reward_se|reward_finished|lowest_reward|relative_rewards|pass@\d+"
    r"|episodes|judged|truncated|failed|declined|response_tokens|entropy)$"
)


def show(config: Config, storage: Storage) -> None:
    folder = _short(config.run_dir)
    lines = [f"Steps trained: {storage.read(run_state.last_step)}"]
    scores: dict[int, dict[str, float]] = {}
    with storage.query("SELECT step, name, value FROM metrics WHERE name LIKE 'eval/%'") as (_, rows):
        for step, name, value in rows:
            scores.setdefault(step, {})[name] = value
    for step in sorted({min(scores), max(scores)}) if scores else ():
        score, when = scores[step], f"after step {step}" if step else "before training"
        if "eval/loss" in score:
            lines.append(f"Held-out loss {when}: {score['eval/loss']:.4f}")
        else:
            lines.append(f"Held-out reward {when}: {evaluation.describe_metrics(score)}")
            prefixes = (f"eval/{tasks.name}" for tasks in config.evaluation.sets)
            lines += [
                f"  {p}/reward: {evaluation.describe_metrics(score, p)}" for p in prefixes if f"{p}/judged" in score
            ]
        lines += [f"  {name}: {value:.3f}" for name, value in score.items() if not _NOT_SHOWN.search(name)]
    if untrained := storage.read(batches.drop_counts):
        lines.append("Groups kept from training: " + ", ".join(f"{n} by {why}" for why, n in untrained.items()))
    with storage.query("SELECT count(*) FROM failures") as (_, rows):
        if failed := next(iter(rows))[0]:
            lines.append(f"Episodes that failed: {failed}; see the `failures` view")
    if (config.run_dir / "model").exists():
        lines.append(f"Model: {folder / 'model'}")
    lines.append(f'Try: {command()} sql {shlex.quote(str(folder))} "{EXAMPLE}"')
    print("", *lines, sep="\n")


def command() -> str:
    """`rollbook` as the user can type it: by its path when its environment is not active."""
    script = Path(sys.executable).with_name("rollbook")
    on_path = str(script.parent) in os.environ.get("PATH", "").split(os.pathsep)
    return "rollbook" if on_path or not script.exists() else shlex.quote(str(_short(script)))


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
