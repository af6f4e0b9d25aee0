"""A set of tasks. Every row is checked before the run starts, and then waits in a temporary file, not in memory."""

import array
import functools
import hashlib
import inspect
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.answers.reference import read_reference
from rollbook.config.schema import DataKind, TaskSet
from rollbook.data import readers
from rollbook.data.columns import USUAL_NAMES, ColumnMapping, normalize_keys
from rollbook.data.delimited import DecimalCommas
from rollbook.data.multimodal import with_media
from rollbook.errors import ConfigError
from rollbook.experience import DatasetTask, Task

NEED_A_PROMPT = ("single_turn", "tool_agent")
SAMPLE_ROWS = 1000  # from which the columns are found


class TaskDataset(Sequence[Task]):
    """A task's id is `<the set's name>:<row>`. Rows count from 0, without blank lines."""

    def __init__(
        self,
        settings: TaskSet,
        purpose: DataKind = "rollouts",
        workflow: plugins.Spec = "single_turn",
        uses_math_reward: bool = False,
    ) -> None:
        self.settings, self._workflow = settings, plugins.split("workflow", settings.workflow or workflow)[0]
        named_columns = [column for key in USUAL_NAMES if (column := getattr(settings, key))]
        name, rows = readers.name_of(settings.path), readers.rows_of(settings.path, named_columns)
        self._folder = settings.path.parent if isinstance(settings.path, Path) else Path.cwd()
        if not (first := list(itertools.islice(rows, SAMPLE_ROWS))):
            raise ConfigError(f"{name} holds no tasks.")
        self._layout = ColumnMapping.find(
            name, [readers.filled(settings.path, row) for _, row in first], purpose, settings
        )
        self._decimal_commas = None
        if uses_math_reward:
            column = (self._layout.columns.get("answer_key") or "").strip().casefold()
            answers = (normalize_keys(row).get(column) for _, row in first)
            self._decimal_commas = DecimalCommas.found_in(readers.delimiter_of(settings.path, named_columns), answers)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array.array("q", [0])  # row N lies between entries N and N + 1
        digest = hashlib.sha256()
        weakref.finalize(self, self._file.close)
        self.specimens: dict[object, int] = {}  # the first row of each kind that asks something more of a template
        self._columns: list[str] = []  # of the whole set, so they are known only after its last row
        columns: dict[str, None] = {}
        for place, row in itertools.chain(first, rows):
            columns.update(dict.fromkeys(row))
            try:
                task = self._task(0, row, {})
                if uses_math_reward and (task.workflow or self._workflow) in NEED_A_PROMPT:
                    read_reference(task.answer)  # other workflows may return their own reward
                self.specimens.setdefault(_kind(task), len(self))
                line = json.dumps(row).encode()
            except (ValueError, TypeError, RecursionError) as error:
                raise ConfigError(f"{name}, {place}: {str(error).removesuffix('.')}.") from error
            digest.update(line)
            with_nulls = row.with_nulls if isinstance(row, readers.ArrowRow) else {}
            line = b"[%b,%b]" % (line, json.dumps(with_nulls).encode())
            self._ends.append(self._ends[-1] + self._file.write(line))
        self._file.flush()
        self._columns = list(columns)
        # By the rows, so that a resume notices other tasks, but not other line endings or another folder.
        self.fingerprint = f"{len(self)} tasks with digest {digest.hexdigest()[:12]}"
        layout = self._layout.describe(readers.filled(settings.path, first[0][1]))
        self.report = f"{name}: {len(self):,} row(s); {layout}"

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]  # which counts a negative index from the end, and raises IndexError
        start, end = self._ends[row : row + 2]
        return self._task(row, *json.loads(os.pread(self._file.fileno(), end - start, start)))

    def _task(self, index: int, row: Mapping[str, Any], with_nulls: dict[str, Any]) -> Task:
        values = readers.filled(self.settings.path, dict(row))
        plain, key = normalize_keys(values), self.settings.workflow_key
        named = None if key is False else plain.get((key or "workflow").casefold())
        own = self._own_workflow(named) if self._layout.purpose == "rollouts" else None
        prompt, answer, tools = self._layout.read(plain, (own or self._workflow) in NEED_A_PROMPT)
        answer = self._decimal_commas.convert(answer) if self._decimal_commas else answer
        prompt = None if prompt is None else with_media(prompt, plain, self._folder)
        task_id = f"{self.settings.name}:{index}"
        nulls = {name: None for name in self._columns if values.get(name) is None} | with_nulls
        return DatasetTask(
            id=task_id,
            source=self.settings.name,
            prompt=prompt,
            answer=answer,
            row=row,
            tools=tools,
            workflow=own,
            with_nulls=nulls,
        )

    def _own_workflow(self, named: Any) -> str | None:
        """The workflow that a row names, unless that is the config's own, whose options then apply."""
        if named in (None, ""):
            return None
        if not isinstance(named, str):
            raise ValueError("a row names its workflow as text; options go in the config (see also tasks.workflow_key)")
        source, _, attribute = named.rpartition(":")
        if source.endswith(".py"):
            named = f"{os.path.abspath(self._folder / source)}:{attribute}"
        name = plugins.split("workflow", named)[0]
        if name == self._workflow:
            return None
        if ":" in name and self.settings.workflow_key is None:
            raise ValueError(
                f"its workflow {name} is code. If you trust the file, set tasks.workflow_key: workflow. "
                "To ignore the column, set it to false"
            )
        return _usable(name)


def _kind(task: Task) -> object:
    messages = task.prompt if isinstance(task.prompt, list) else ()
    calls, results = any("tool_calls" in each for each in messages), any(each["role"] == "tool" for each in messages)
    return bool(task.tools), calls, results, any(isinstance(each["content"], list) for each in messages)


@functools.cache
def _usable(name: str) -> str:
    target, _ = plugins.check("workflow", name)
    if not inspect.iscoroutinefunction(target.__call__ if inspect.isclass(target) else target):
        raise ValueError(f"its workflow {name} is no `async def` function")
    return name
