"""A dataset of tasks. Every row is validated before the run starts, and is then kept in a temporary file."""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.answers.reference import check_reference
from rollbook.config.schema import DataKind, TaskSet
from rollbook.data import Row, readers
from rollbook.data.chat_formats import template_features, to_tool_schemas
from rollbook.data.columns import STANDARD_NAMES, ColumnMapping, normalize_keys, normalize_name
from rollbook.data.delimited import DecimalCommas, check_sign
from rollbook.data.multimodal import with_media
from rollbook.data.prompt_template import template_columns
from rollbook.data.row_shapes import Location, RowShapes, cell_at, locate
from rollbook.data.row_store import RowStore
from rollbook.errors import ConfigError
from rollbook.experience import DatasetTask, Task

WORKFLOWS_WITH_PROMPT = ("single_turn", "tool_agent")
DETECTION_ROWS = 1000  # The columns and the decimal mark are detected from this many rows.
MAX_SHAPES = 1000  # The check remembers this many row shapes. A row of any other shape is made into a task.


class TaskDataset(Sequence[Task]):
    """The tasks of one dataset. A task's id is `<dataset name>:<row>`, where rows count from 0 and skip blank lines."""

    def __init__(
        self,
        settings: TaskSet,
        purpose: DataKind = "rollouts",
        workflow: plugins.Spec = "single_turn",
        uses_math_reward: bool = False,
        saved: Path | None = None,
    ) -> None:
        """Read and check the dataset, or take it from a file that `save` has written for the same arguments."""
        source = settings.path
        self.settings = settings
        self.source_name = readers.source_name(source)
        self._default_workflow = plugins.split("workflow", settings.workflow or workflow)[0]
        self._folder = source.parent if isinstance(source, Path) else Path.cwd()
        self._purpose, self._uses_math_reward = purpose, uses_math_reward
        self._rows = RowStore()
        self._all_columns: list[str] = []
        self.sample_rows: dict[tuple[bool, ...], int] = {}  # the first row with each set of `template_features`
        self.row_workflows: set[str] = set()  # the workflows that rows name, other than the configured one
        if saved:
            self._load(saved)
        else:
            self._read_source()
        # The digest covers the parsed rows, so a resume notices changed tasks, but not new line endings or a move.
        self.fingerprint = f"{len(self)} tasks with digest {self._digest[:12]}"
        first_row = readers.without_empty_cells(source, self._rows.read(0)[0])
        self.report = f"{self.source_name}: {len(self):,} row(s); {self._mapping.describe(first_row)}"

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError.
        return self._make_task(index, *self._rows.read(index))

    def has_column(self, name: str) -> bool:
        """Return whether any row has a column of this name, matched as `workflow_key` is."""
        return name.casefold() in map(normalize_name, self._all_columns)

    def save(self, path: Path) -> None:
        """Write the checked dataset to a file, from which a worker loads it without checking it again."""
        summary = {
            "digest": self._digest,
            "delimiter": self._delimiter,
            "columns": self._all_columns,
            "sample_rows": list(self.sample_rows.items()),
            "row_workflows": list(self.row_workflows),
        }
        self._rows.save(path, summary)

    def _load(self, path: Path) -> None:
        summary = self._rows.load(path)
        self._digest: str = summary["digest"]
        self._delimiter: str | None = summary["delimiter"]
        self._all_columns = summary["columns"]
        self.sample_rows = {tuple(features): index for features, index in summary["sample_rows"]}
        self.row_workflows = set(summary["row_workflows"])
        self._detect_columns([self._rows.read(index)[0] for index in range(min(len(self), DETECTION_ROWS))])

    def _read_source(self) -> None:
        settings = self.settings
        configured_columns = [column for key in STANDARD_NAMES if (column := getattr(settings, key))]
        configured_columns += template_columns(settings.prompt_template)
        self._delimiter = readers.delimiter_of(settings.path, configured_columns)
        # Closing the reader removes its progress bar before an error is printed.
        with contextlib.closing(readers.read_rows(settings.path, configured_columns)) as rows:
            first_rows = list(itertools.islice(rows, DETECTION_ROWS))
            if not first_rows:
                raise ConfigError(f"{self.source_name} holds no tasks.")
            self._detect_columns([row for _, row in first_rows])
            self._check_and_store(itertools.chain(first_rows, rows))
        self._digest = self._rows.finish()

    def _detect_columns(self, first_rows: Sequence[Row]) -> None:
        sample = [readers.without_empty_cells(self.settings.path, row) for row in first_rows]
        self._mapping = ColumnMapping(self.source_name, sample, self._purpose, self.settings)
        self._answer_column = self._mapping.columns.get("answer_key") or ""
        self._decimal_commas = None
        if self._uses_math_reward:
            answers = (normalize_keys(row).get(normalize_name(self._answer_column)) for row in first_rows)
            self._decimal_commas = DecimalCommas.detect(self._delimiter, answers)

    def _check_and_store(self, rows: Iterable[tuple[str, Row]]) -> None:
        """Check that each row makes a task, and store it. If its shape is known, only the answer is in doubt."""
        shapes = RowShapes(self._mapping, self.settings)
        checked: dict[Hashable, list[Location]] = {}  # by shape, the cells that the math reward must be able to read
        columns: dict[str, None] = {}
        for location, row in rows:
            try:
                shape = shapes.shape(row)
                if (answer_cells := checked.get(shape)) is None:
                    columns.update(dict.fromkeys(row))
                    answer_cells = self._check_row(row)
                    if shape is not None and answer_cells is not None and len(checked) < MAX_SHAPES:
                        checked[shape] = answer_cells
                for answer_cell in answer_cells or ():
                    self._check_answer(self._convert_answer(cell_at(row, answer_cell)))
                self._rows.append(row, getattr(row, "with_nulls", None))
            except (ValueError, TypeError, RecursionError) as error:
                raise ConfigError(f"{self.source_name}, {location}: {str(error).removesuffix('.')}.") from error
        self._all_columns = list(columns)

    def _check_row(self, row: Row) -> list[Location] | None:
        """Make a row's task. Return the answer cells to check in rows of its shape, or None if that would not do."""
        task = self._make_task(len(self), row, {})
        self.sample_rows.setdefault(template_features(task), len(self))
        if task.workflow:
            self.row_workflows.add(task.workflow)
        if not self._uses_math_reward or (task.workflow or self._default_workflow) not in WORKFLOWS_WITH_PROMPT:
            return []  # Other workflows may return their own reward, and need no answer.
        self._check_answer(task.answer)
        locations = locate(row, self._answer_column)
        if len(locations) == 1 and self._convert_answer(cell_at(row, locations[0])) == task.answer:
            return locations
        return None  # The answer is not simply a cell. It may be the conversation's last message.

    def _check_answer(self, answer: object) -> None:
        if self._delimiter:
            check_sign(answer)
        check_reference(answer)

    def _convert_answer(self, answer: object) -> object:
        return self._decimal_commas.convert(answer) if self._decimal_commas else answer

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
            answer=self._convert_answer(answer),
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


@functools.cache
def _check_workflow(name: str) -> None:
    workflow, _ = plugins.check("workflow", name)
    if not inspect.iscoroutinefunction(workflow.__call__ if inspect.isclass(workflow) else workflow):
        raise ValueError(f"its workflow {name} is not an `async def` function")
