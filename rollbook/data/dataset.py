"""A dataset of tasks. Every row is validated before the run starts, and is then kept in a temporary file."""

import array
import functools
import hashlib
import inspect
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.answers.reference import read_reference
from rollbook.config.schema import DataKind, TaskSet
from rollbook.data import Row, readers
from rollbook.data.chat_formats import to_tool_schemas
from rollbook.data.columns import STANDARD_NAMES, ColumnMapping, normalize_keys, normalize_name
from rollbook.data.delimited import DecimalCommas
from rollbook.data.multimodal import with_media
from rollbook.errors import ConfigError
from rollbook.experience import DatasetTask, Task

WORKFLOWS_WITH_PROMPT = ("single_turn", "tool_agent")
DETECTION_ROWS = 1000  # The columns and the decimal mark are detected from this many rows.


class TaskDataset(Sequence[Task]):
    """The tasks of one dataset. A task's id is `<dataset name>:<row>`, where rows count from 0 and skip blank lines."""

    def __init__(
        self,
        settings: TaskSet,
        purpose: DataKind = "rollouts",
        workflow: plugins.Spec = "single_turn",
        uses_math_reward: bool = False,
    ) -> None:
        source = settings.path
        self.settings = settings
        self.source_name = readers.source_name(source)
        self._default_workflow = plugins.split("workflow", settings.workflow or workflow)[0]
        self._folder = source.parent if isinstance(source, Path) else Path.cwd()

        configured_columns = [column for key in STANDARD_NAMES if (column := getattr(settings, key))]
        rows = readers.read_rows(source, configured_columns)
        first_rows = list(itertools.islice(rows, DETECTION_ROWS))
        if not first_rows:
            raise ConfigError(f"{self.source_name} holds no tasks.")
        sample = [readers.without_empty_cells(source, row) for _, row in first_rows]
        self._mapping = ColumnMapping(self.source_name, sample, purpose, settings)
        self._decimal_commas = None
        if uses_math_reward:
            answer_column = normalize_name(self._mapping.columns.get("answer_key") or "")
            answers = (normalize_keys(row).get(answer_column) for _, row in first_rows)
            self._decimal_commas = DecimalCommas.detect(readers.delimiter_of(source, configured_columns), answers)

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])  # Row N lies between offsets N and N + 1 of the file.
        self._all_columns: list[str] = []
        self.sample_rows: dict[tuple[bool, ...], int] = {}  # the first row with each set of `_template_features`
        digest = self._validate_and_store(itertools.chain(first_rows, rows), uses_math_reward)
        # The digest covers the parsed rows, so a resume notices changed tasks, but not new line endings or a move.
        self.fingerprint = f"{len(self)} tasks with digest {digest[:12]}"
        self.report = f"{self.source_name}: {len(self):,} row(s); {self._mapping.describe(sample[0])}"

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError.
        start, end = self._offsets[index : index + 2]
        row, with_nulls = json.loads(os.pread(self._file.fileno(), end - start, start))
        return self._make_task(index, row, with_nulls)

    def _validate_and_store(self, rows: Iterable[tuple[str, Row]], uses_math_reward: bool) -> str:
        """Check that each row makes a task, and append it to the temporary file. Return the digest of all rows."""
        digest = hashlib.sha256()
        columns: dict[str, None] = {}
        for location, row in rows:
            columns.update(dict.fromkeys(row))
            try:
                task = self._make_task(len(self), row, {})
                if uses_math_reward and (task.workflow or self._default_workflow) in WORKFLOWS_WITH_PROMPT:
                    read_reference(task.answer)  # Other workflows may return their own reward, and need no answer.
                self.sample_rows.setdefault(_template_features(task), len(self))
                encoded_row = json.dumps(row).encode()
            except (ValueError, TypeError, RecursionError) as error:
                raise ConfigError(f"{self.source_name}, {location}: {str(error).removesuffix('.')}.") from error
            digest.update(encoded_row)
            with_nulls = row.with_nulls if isinstance(row, readers.ArrowRow) else {}
            size = self._file.write(b"[%b,%b]" % (encoded_row, json.dumps(with_nulls).encode()))
            self._offsets.append(self._offsets[-1] + size)
        self._file.flush()
        self._all_columns = list(columns)
        return digest.hexdigest()

    def _make_task(self, index: int, row: Row, with_nulls: Row) -> Task:
        values = readers.without_empty_cells(self.settings.path, row)
        normalized = normalize_keys(values)
        workflow = self._row_workflow(normalized)
        tools = to_tool_schemas(normalized.get("tools") or normalized.get("functions"))
        prompt, answer = self._mapping.extract(
            normalized, (workflow or self._default_workflow) in WORKFLOWS_WITH_PROMPT
        )
        return DatasetTask(
            id=f"{self.settings.name}:{index}",
            source=self.settings.name,
            prompt=None if prompt is None else with_media(prompt, normalized, self._folder),
            answer=self._decimal_commas.convert(answer) if self._decimal_commas else answer,
            row=row,
            tools=tools,
            workflow=workflow,
            with_nulls={column: None for column in self._all_columns if values.get(column) is None} | with_nulls,
        )

    def _row_workflow(self, row: Row) -> str | None:
        """Return the workflow that a row selects. None means the config's workflow, with the config's options."""
        key = self.settings.workflow_key
        if key is False or self._mapping.purpose != "rollouts":
            return None
        cell = row.get((key or "workflow").casefold())
        if cell is None or cell == "":
            return None
        if not isinstance(cell, str):
            raise ValueError("a row names its workflow as text; options go in the config (see also tasks.workflow_key)")
        file, _, attribute = cell.rpartition(":")
        if file.endswith(".py"):
            cell = f"{os.path.abspath(self._folder / file)}:{attribute}"
        name = plugins.split("workflow", cell)[0]
        if name == self._default_workflow:
            return None
        if ":" in name and key is None:
            raise ValueError(
                f"its workflow {name} is code. If you trust the file, set tasks.workflow_key: workflow. "
                "To ignore the column, set it to false"
            )
        _check_workflow(name)
        return name


def column_value(row: Mapping[str, Any], column: str) -> object:
    """Return a row's value in a column, or in a nested one such as `extra_info.level`. An empty cell gives None."""
    cells, name = normalize_keys(dict(row)), normalize_name(column)
    outer, _, inner = name.partition(".")
    if name not in cells and isinstance(cells.get(outer), dict):
        return column_value(cells[outer], inner)
    return None if cells.get(name) == "" else cells.get(name)


def _template_features(task: Task) -> tuple[bool, ...]:
    """Return which of the features that a chat template may lack are needed to render this task."""
    messages = task.prompt if isinstance(task.prompt, list) else ()
    has_tool_calls = any("tool_calls" in message for message in messages)
    has_tool_results = any(message["role"] == "tool" for message in messages)
    has_content_parts = any(isinstance(message["content"], list) for message in messages)
    return bool(task.tools), has_tool_calls, has_tool_results, has_content_parts


@functools.cache
def _check_workflow(name: str) -> None:
    workflow, _ = plugins.check("workflow", name)
    if not inspect.iscoroutinefunction(workflow.__call__ if inspect.isclass(workflow) else workflow):
        raise ValueError(f"its workflow {name} is not an `async def` function")
