"""`rollbook compare`: how two runs differ in their settings, their metrics and the held-out tasks that they solve."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist, fmean, stdev

import sqlalchemy as sa

from rollbook.analysis import held_out
from rollbook.analysis.held_out import TaskResult
from rollbook.analysis.runs import StoredRun
from rollbook.buffer.schema import Row, measurements
from rollbook.buffer.storages.database import Database
from rollbook.errors import RollbookError, hide_passwords
from rollbook.utils.rounding import all_same

METRICS = (
    "rollout/reward",
    "eval/reward",
    "eval/loss",
    "eval/win_rate",
    "train/loss",
    "rollout/truncated",
    "rollout/response_tokens",
    "time/step",
)


def compare(first: StoredRun, second: StoredRun, step: int | None, max_tasks: int) -> Row:
    """Return the object that `rollbook compare --json` prints. Each pair in it has the first run's value first."""
    runs = (first, second)
    latest = []
    for run in runs:
        with run.open() as storage:
            latest.append(storage.read(_latest_metrics, step))
    names = [name for name in METRICS if any(name in values for values in latest)]
    return {
        "runs": [run.name for run in runs],
        "settings": setting_differences(runs),
        "metrics": {name: [values.get(name) for values in latest] for name in names},
        "held_out": _compare_held_out(runs, step, max_tasks),
    }


def setting_differences(runs: Sequence[StoredRun]) -> dict[str, list[str | None]] | None:
    """Return each run's value, as JSON text, for the keys that differ. Return None if a run has no saved settings."""
    if not all(run.settings for run in runs):
        return None
    settings = [dict(_flatten(run.settings)) for run in runs]
    keys = sorted(set().union(*settings) - {"run_dir"})
    values = {key: [run_settings.get(key) for run_settings in settings] for key in keys}
    return {key: texts for key, texts in values.items() if len({text or "null" for text in texts}) > 1}


def paired_interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% interval for the mean. There is none if the differences show no spread to estimate from."""
    if all_same(differences):
        return None
    margin = _t_quantile(len(differences) - 1) * stdev(differences) / math.sqrt(len(differences))
    return fmean(differences) - margin, fmean(differences) + margin


def _t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t. From three degrees of freedom on, it is a series accurate to 0.2%."""
    if degrees < 3:
        return {1: 12.7062, 2: 4.30265}[degrees]
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


def _flatten(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", hide_passwords(json.dumps(value, ensure_ascii=False, default=str))


def _latest_metrics(db: Database, last_step: int | None) -> dict[str, Row]:
    query = sa.select(*measurements.c["step", "value"]).order_by(measurements.c.step.desc()).limit(1)
    if last_step is not None:
        query = query.where(measurements.c.step <= last_step)
    rows = {name: db.execute(query.where(measurements.c.name == name)).mappings().first() for name in METRICS}
    return {name: dict(row) for name, row in rows.items() if row}


def _compare_held_out(runs: Sequence[StoredRun], step: int | None, max_tasks: int) -> Row | None:
    """Compare the evaluations at `step`, or else each run's last. Return None if a run has no evaluation."""
    steps, results = [], []
    for run in runs:
        with run.open() as storage:
            evaluated = storage.read(held_out.evaluated_steps)
            if step is not None and step not in evaluated:
                available = ", ".join(map(str, evaluated)) or "none"
                raise RollbookError(f"{run.name} has no evaluation at step {step}. Its evaluated steps: {available}.")
            if not evaluated:
                return None
            steps.append(evaluated[-1] if step is None else step)
            results.append(storage.read(held_out.read_evaluation, steps[-1], run.pass_reward))
    first, second = results
    pairs = {
        task_id: (task, second[task_id])
        for task_id, task in first.items()
        if task_id in second and _is_same_task(task, second[task_id])
    }
    differences = [after.reward - before.reward for before, after in pairs.values()]
    solved_only = [
        [task_id for task_id, pair in pairs.items() if pair[side].solved and not pair[1 - side].solved]
        for side in (0, 1)
    ]
    return {
        "steps": steps,
        "tasks": len(pairs),
        "unpaired": [len(tasks) - len(pairs) for tasks in results],
        "reward": [fmean(pair[side].reward for pair in pairs.values()) if pairs else None for side in (0, 1)],
        "difference": fmean(differences) if pairs else None,
        "interval": paired_interval(differences),
        "episodes": [_count_episodes([pair[side] for pair in pairs.values()]) for side in (0, 1)],
        "pass_reward": [run.pass_reward for run in runs],
        "solved": [sum(pair[side].solved for pair in pairs.values()) for side in (0, 1)],
        "solved_only": list(map(len, solved_only)),
        "examples": [
            _describe_tasks(runs, {task_id: pairs[task_id] for task_id in task_ids[:max_tasks]})
            for task_ids in solved_only
        ],
    }


def _count_episodes(tasks: Sequence[TaskResult]) -> dict[str, int]:
    """Count the episodes that did not end normally. A token limit or a broken judge can decide a comparison."""
    endings = Counter(episode.ending for task in tasks for episode in task.episodes)
    failed = endings.total() - endings["stop"] - endings["truncated"]
    return {"total": endings.total(), "truncated": endings["truncated"], "failed": failed}


def _is_same_task(first: TaskResult, second: TaskResult) -> bool:
    """A task's id is only a row number, so runs on different files can give one id to different tasks."""
    if first.row and second.row:
        return first.row == second.row
    return first.prompt is None or second.prompt is None or first.prompt == second.prompt


def _describe_tasks(runs: Sequence[StoredRun], pairs: Mapping[str, tuple[TaskResult, TaskResult]]) -> list[Row]:
    """Describe each task with one episode from each run, which is typical of whether that run solves it."""
    described: list[Row] = [
        {
            "task_id": task_id,
            "prompt": first.prompt or second.prompt,
            "answer": (first.row or second.row or (None, None))[1],
            "episodes": [],
        }
        for task_id, (first, second) in pairs.items()
    ]
    for side, run in enumerate(runs):
        tasks = [pair[side] for pair in pairs.values()]
        episodes = [next(episode for episode in task.episodes if episode.solved == task.solved) for task in tasks]
        record_ids = [episode.last_record_id for episode in episodes if episode.last_record_id]
        with run.open() as storage:
            responses = storage.read(held_out.read_responses, record_ids)
        for description, episode in zip(described, episodes, strict=True):
            outcome = {"group_id": episode.group_id, "reward": episode.reward, "ending": episode.ending}
            description["episodes"].append(outcome | {"response": responses.get(episode.last_record_id or 0, "")})
    return described
