"""Recognize rows that must make a valid task, because a row that differs from them only in ordinary text has.

Making a task costs ten times as much as reading its row. Most rows of a dataset have the same shape, which is all that
the checks depend on, so only the first row of each shape is made into a task before the run starts.
"""

import re
from collections.abc import Collection, Hashable

from rollbook.config.schema import TaskSet
from rollbook.data import Row
from rollbook.data.columns import ColumnMapping, normalize_keys, normalize_name
from rollbook.data.prompt_template import template_columns

# Every column that `columns.py`, `multimodal.py` or `dataset.py` reads by a fixed name must be in one of these.
TEXT_COLUMNS = ("system", "system_prompt", "input")
LITERAL_COLUMNS = ("tools", "functions", "image", "images", "video", "videos", "history")
KTO_COLUMNS = ("label", "kto_tag")
MAX_LITERAL_CHARACTERS = 20_000

Location = tuple[str, str | None]  # a column as the row spells it, and the normalized name of a field in it, if any

_TAG = re.compile(r"<[A-Za-z/|]")  # such as <image> and </think>
_MESSAGE_TEXT = ("content", "value")


class _Unusual(Exception):
    """The row holds text that the checks look into, so it has no shape."""


class RowShapes:
    def __init__(self, mapping: ColumnMapping, settings: TaskSet) -> None:
        mapped = [*filter(None, mapping.columns.values()), *template_columns(settings.prompt_template)]
        self._text_columns = [*map(normalize_name, mapped), *TEXT_COLUMNS]
        # Messages in other columns are compared by their text, as the two sides of a preference pair are.
        self._chat_column = normalize_name(mapping.columns["prompt_key"] or "")
        self._literal_columns = [*LITERAL_COLUMNS, normalize_name(settings.workflow_key or "workflow")]
        if mapping.purpose == "sft":
            self._literal_columns += KTO_COLUMNS
        self._plans: dict[tuple[str, ...], list[tuple[str, str | None, bool, bool]]] = {}

    def shape(self, row: Row) -> Hashable | None:
        """Return a value that is equal for rows that the checks treat alike, or None if the row must be checked."""
        columns = tuple(row)
        if (plan := self._plans.get(columns)) is None:
            plan = self._plans[columns] = self._plan(columns)
        shape: list[Hashable] = [columns]
        try:
            for column, field, is_text, is_chat in plan:
                cell = row[column] if field is None else cell_at(row, (column, field))
                if is_text and isinstance(cell, str):
                    shape.append(_text_shape(cell))
                elif is_text and isinstance(cell, (int, float)):
                    shape.append((type(cell).__name__, bool(cell)))
                elif is_chat and isinstance(cell, list):
                    shape.append(tuple(map(_message_shape, cell)))
                else:
                    shape.append(_literal(cell))
        except _Unusual:
            return None
        return tuple(shape)

    def _plan(self, columns: tuple[str, ...]) -> list[tuple[str, str | None, bool, bool]]:
        """List the cells that the checks read in rows with these columns, and whether each may be any text or chat."""
        plan = []
        for name in dict.fromkeys([*self._text_columns, *self._literal_columns]):
            is_text = name not in self._literal_columns
            plan += [(*location, is_text, is_text and name == self._chat_column) for location in locate(columns, name)]
        return plan


def locate(columns: Collection[str], name: str) -> list[Location]:
    """Return the cells that a name such as `answer` or `extra_info.answer` could stand for among these columns."""
    name = normalize_name(name)
    outer, dot, field = name.partition(".")
    whole: list[Location] = [(column, None) for column in columns if normalize_name(column) == name]
    return whole + [(column, field) for column in columns if dot and normalize_name(column) == outer]


def cell_at(row: Row, location: Location) -> object:
    column, field = location
    if field is None:
        return row[column]
    return normalize_keys(row[column]).get(field) if isinstance(row[column], dict) else None


def _text_shape(text: str) -> Hashable:
    start = text.lstrip()[:1]
    if not start:
        return _literal(text)
    if start in "[{" or ("<" in text and _TAG.search(text)):  # It may be JSON, or have a marker.
        raise _Unusual
    return str


def _message_shape(message: object) -> Hashable:
    if not isinstance(message, dict):
        raise _Unusual
    return tuple(
        [
            (key, _text_shape(value) if key in _MESSAGE_TEXT and isinstance(value, str) else _literal(value))
            for key, value in message.items()
        ]
    )


def _literal(value: object) -> str:
    text = repr(value)
    if len(text) > MAX_LITERAL_CHARACTERS:
        raise _Unusual
    return text
