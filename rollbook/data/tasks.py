"""A file of tasks: find its prompt and answer columns, and check every row before the run starts."""

import functools
import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.config.sections import Config, Tasks
from rollbook.data.generated import generate_rows
from rollbook.data.jsonl import read_rows
from rollbook.data.pictures import with_media
from rollbook.errors import ConfigError, suggest
from rollbook.task import Task

USUAL_NAMES = {
    "prompt_key": ("prompt", "question", "problem", "messages", "query", "instruction"),
    "answer_key": ("answer", "ground_truth", "final_answer", "solution", "target", "label"),
}
NEED_A_PROMPT = ("single_turn", "tool_agent")


@dataclass(frozen=True)
class RunTasks:
    train: Sequence[Task]
    eval: Sequence[Task]

    @classmethod
    def read(cls, config: Config) -> "RunTasks":
        settings, workflow = config.tasks, plugins.split("workflow", config.explorer.workflow)[0]
        if settings.path is None:
            raise ConfigError("'tasks.path' is required: the explorer needs a JSON Lines file of tasks.")
        held_out = read_tasks(settings.eval_path, "eval", settings, workflow) if settings.eval_path else []
        return cls(read_tasks(settings.path, "train", settings, workflow), held_out)

    def pinned(self) -> dict[str, str]:
        """The files by their rows, so that a resume notices other tasks but not other line endings or folders."""
        files = {"tasks.path": self.train, "tasks.eval_path": self.eval}
        return {key: f"{len(tasks)} tasks with digest {_digest(tasks)}" for key, tasks in files.items() if tasks}


def read_tasks(origin: Path | plugins.Spec, source: str, settings: Tasks, workflow: str = "single_turn") -> list[Task]:
    """Read tasks, whose ids are `source:row`. Rows count from 0, without blank lines."""
    if isinstance(origin, Path):
        rows, name, unit, folder = list(read_rows(origin)), str(origin), "line", origin.parent
    else:
        rows, name, unit, folder = list(generate_rows(origin)), plugins.label("tasks", origin), "row", Path.cwd()
    if not rows:
        raise ConfigError(f"{name} holds no tasks.")
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    prompt_column = _column(name, columns, "prompt_key", settings.prompt_key)
    answer_column = _column(name, columns, "answer_key", settings.answer_key)
    tasks = []
    for index, (line, row) in enumerate(rows):
        try:
            own = _workflow(_value(row, settings.workflow_key), workflow, folder)
            prompt = _value(row, prompt_column)
            if prompt is not None or (own or workflow) in NEED_A_PROMPT:
                prompt = with_media(_checked(prompt, prompt_column, columns), row, folder)
        except ValueError as error:
            raise ConfigError(f"{name}, {unit} {line}: {str(error).removesuffix('.')}.") from error
        tasks.append(
            Task(id=f"{source}:{index}", prompt=prompt, answer=_value(row, answer_column), row=row, workflow=own)
        )
    return tasks


def _checked(prompt: Any, column: str | None, columns: Sequence[str]) -> Any:
    if column is None:
        raise ValueError(f"there is no usual prompt column. Set tasks.prompt_key to one of: {', '.join(columns)}")
    if not _is_prompt(prompt):
        wanted = "text or a list of messages with a role and content"
        raise ValueError(f"'{column}' must be {wanted}, not {json.dumps(prompt):.60}")
    return prompt


def _workflow(named: Any, configured: str, folder: Path) -> str | None:
    """The workflow that a row names, unless that is the config's own, whose options then apply."""
    if named in (None, ""):
        return None
    if not isinstance(named, str):
        raise ValueError("a row names its workflow as text; options go in the config (see also tasks.workflow_key)")
    source, _, attribute = named.rpartition(":")
    name = plugins.split(
        "workflow", f"{os.path.abspath(folder / source)}:{attribute}" if source.endswith(".py") else named
    )[0]
    return None if name == configured else _usable(name)


@functools.cache
def _usable(name: str) -> str:
    target, _ = plugins.check("workflow", name)
    if not inspect.iscoroutinefunction(target.__call__ if inspect.isclass(target) else target):
        raise ValueError(f"its workflow {name} is no `async def` function")
    return name


def _digest(tasks: Sequence[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps(task.row, sort_keys=True).encode())
    return digest.hexdigest()[:12]


def _column(path: str, columns: Sequence[str], setting: str, given: str | None) -> str | None:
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
