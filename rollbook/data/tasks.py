"""A file of tasks: find its prompt and answer columns, and check every row before the run starts."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollbook.config.sections import Tasks
from rollbook.data.jsonl import read_rows
from rollbook.errors import ConfigError, suggest
from rollbook.task import Task

USUAL_NAMES = {
    "prompt_key": ("prompt", "question", "problem", "messages", "query", "instruction"),
    "answer_key": ("answer", "ground_truth", "final_answer", "solution", "target", "label"),
}


@dataclass(frozen=True)
class RunTasks:
    train: Sequence[Task]
    eval: Sequence[Task]

    @classmethod
    def read(cls, settings: Tasks) -> "RunTasks":
        if settings.path is None:
            raise ConfigError("'tasks.path' is required: the explorer needs a JSON Lines file of tasks.")
        keys = (settings.prompt_key, settings.answer_key)
        held_out = read_tasks(settings.eval_path, "eval", *keys) if settings.eval_path else []
        return cls(read_tasks(settings.path, "train", *keys), held_out)

    def pinned(self) -> dict[str, str]:
        """The files by their rows, so that a resume notices other tasks but not other line endings or folders."""
        files = {"tasks.path": self.train, "tasks.eval_path": self.eval}
        return {key: f"{len(tasks)} tasks with digest {_digest(tasks)}" for key, tasks in files.items() if tasks}


def read_tasks(path: Path, source: str, prompt_key: str | None = None, answer_key: str | None = None) -> list[Task]:
    """Read tasks, whose ids are `source:row`. Rows count from 0, without blank lines."""
    rows = list(read_rows(path))
    if not rows:
        raise ConfigError(f"{path} holds no tasks.")
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    prompt_column = _column(path, columns, "prompt_key", prompt_key)
    answer_column = _column(path, columns, "answer_key", answer_key)
    if prompt_column is None:
        raise ConfigError(f"{path} has no usual prompt column. Set tasks.prompt_key to one of: {', '.join(columns)}.")
    tasks = []
    for index, (line, row) in enumerate(rows):
        prompt = _value(row, prompt_column)
        if not _is_prompt(prompt):
            raise ConfigError(
                f"{path}, line {line}: '{prompt_column}' must be text or a list of messages with a role and content, "
                f"not {json.dumps(prompt):.60}."
            )
        tasks.append(Task(id=f"{source}:{index}", prompt=prompt, answer=_value(row, answer_column), row=row))
    return tasks


def _digest(tasks: Sequence[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps(task.row, sort_keys=True).encode())
    return digest.hexdigest()[:12]


def _column(path: Path, columns: Sequence[str], setting: str, given: str | None) -> str | None:
    wanted = USUAL_NAMES[setting] if given is None else (_plain(given),)
    found = _distinct(name for name in columns if _plain(name) in wanted)
    if given is not None:
        if not found:
            raise ConfigError(f"{path} has no column '{given}' (tasks.{setting}). {suggest(given, columns)}")
        return given
    if setting == "answer_key" and len(found) > 1:  # a worked solution often stands beside the answer
        found = [name for name in found if _plain(name) != "solution"]
    if len(found) > 1:
        raise ConfigError(f"{path} has the columns {' and '.join(found)}. Set tasks.{setting} to the one to use.")
    return found[0] if found else None


def _distinct(names: Iterable[str]) -> list[str]:
    return list({_plain(name): name for name in names}.values())


def _plain(name: str) -> str:
    return name.strip().casefold()


def _value(row: Mapping[str, Any], column: str | None) -> Any:
    if column is None or column in row:
        return row.get(column or "")
    return next((value for name, value in row.items() if _plain(name) == _plain(column)), None)


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, str):
        return bool(prompt.strip())
    is_list = isinstance(prompt, list) and bool(prompt)
    return is_list and all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in prompt)
