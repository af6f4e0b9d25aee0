"""The columns of a `records` export, and the conversion of stored records to rows and back.

A row holds a record as it was generated. What operators changed is in its `verdict` column.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, get_args

import numpy as np

from rollbook.buffer.conversation import conversations
from rollbook.buffer.filter_result import CHANGEABLE_FIELDS, FilterResult, changed_fields
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.write import GroupInsert
from rollbook.data import Row
from rollbook.data.columns import normalize_name
from rollbook.data.writers import ColumnType
from rollbook.errors import suggest
from rollbook.experience import FIELDS, TOKEN_ARRAYS, Experience, Group, WrittenGroup, episode_positions
from rollbook.utils.text import sanitize_text
from rollbook.utils.token_arrays import frozen


def _column_type(field: Field[object]) -> ColumnType:
    special: dict[str, ColumnType] = {**TOKEN_ARRAYS, "inputs": "inputs", "info": "json"}
    allowed = (field.type, *get_args(field.type))
    return special.get(field.name) or (float if float in allowed else int if int in allowed else str)


_FIELD_TYPES = {field.name: _column_type(field) for field in fields(Experience)} | {"message_layout": str}
_MOST_READ = ("task_id", "episode_id", "turn", "prompt", "response", "reward", "finish_reason")  # These come first.
_ORIGIN = ("source", "explorer", "parent_id", "added_by")  # These are fields of `GroupInsert`.
_GROUP_DEFAULTS = {"split": "train", "group_priority": 0.0, "written": 0, **dict.fromkeys(_ORIGIN)}
COLUMNS: dict[str, ColumnType] = {
    "group_id": str,
    "split": str,
    **{name: _FIELD_TYPES[name] for name in _MOST_READ},
    "dropped_by": str,
    **{name: kind for name, kind in _FIELD_TYPES.items() if name not in TOKEN_ARRAYS},
    "group_priority": float,
    **dict.fromkeys(_ORIGIN, str),
    "written": int,  # 1 for an example to imitate in a run that trains on rollouts
    "verdict": "json",  # the fields that operators changed
    "exact": "json",  # the texts that their own columns cannot represent exactly
    **TOKEN_ARRAYS,
}
_REQUIRED = [
    "group_id",
    *(field.name for field in fields(Experience) if field.default is field.default_factory is MISSING),
]
_IMPORTED = "imported"  # No pipeline has this signature, so a trainer runs its own operators on imported groups.


def to_rows(stored: StoredGroup, positions: Iterable[int]) -> Iterator[Row]:
    reasons = stored.dropped_by
    for position in positions:
        record = stored.generated[position]
        row = {name: getattr(record, name) for name in FIELDS}
        exact = {
            name: value for name, value in row.items() if isinstance(value, str) and _needs_exact_copy(name, value)
        }
        yield row | {
            **{name: sanitize_text(text) for name, text in exact.items()},
            "group_id": stored.row["id"],
            "split": "eval" if stored.evaluation else "train",
            "group_priority": stored.row["priority"],
            **{name: stored.row[name] for name in _ORIGIN},
            "written": int(stored.written),
            "dropped_by": reasons[position],
            "inputs": [_encode_input(name, array) for name, array in record.inputs.items()],
            "verdict": changed_fields(record, stored.filtered[position]) or None,
            "exact": exact or None,
        }


def parse_row(file_row: Row) -> Row:
    """Check the columns of a row as a file has it, and convert each cell to its column's type. Nulls are dropped."""
    row = {normalize_name(name): value for name, value in file_row.items() if value is not None}
    if unknown := [name for name in row if name not in COLUMNS]:
        hint = suggest(unknown[0], COLUMNS)
        raise ValueError(f"a record has no column '{unknown[0]:.80}', and values of your own belong in info. {hint}")
    if missing := [name for name in _REQUIRED if name not in row]:
        raise ValueError(f"it has no {' or '.join(missing)}")
    return {name: _parse_cell(name, value) for name, value in row.items()}


def to_records(row: Row, array_cache: dict[object, np.ndarray]) -> tuple[Experience, Experience]:
    """Return a parsed row's record as generated, and as operators left it.

    `array_cache` lets the records of one group share equal inputs, such as an image.
    """
    exact, changes = row.get("exact", {}), row.get("verdict", {})
    if not isinstance(exact, Mapping) or not all(_FIELD_TYPES.get(name) is str for name in exact):
        raise ValueError("exact must map the names of text fields to their values")
    if not isinstance(changes, Mapping) or changes.keys() - CHANGEABLE_FIELDS:
        raise ValueError(f"verdict must be a JSON object with some of {', '.join(CHANGEABLE_FIELDS)}")
    if row.get("split", "train") not in ("train", "eval"):
        raise ValueError(f"split must be train or eval, not {row['split']!r:.80}")
    values = {name: row[name] for name in FIELDS if name in row}
    values.update(exact, inputs=_decode_inputs(row.get("inputs", []), array_cache))
    layout = values.pop("message_layout", None)
    generated = Experience(**values).replace(message_layout=layout)
    filtered = generated.replace(**changes) if changes else generated
    if (filtered.action_mask > generated.action_mask).any():
        raise ValueError("verdict unmasks tokens that the policy did not choose")
    return generated, filtered


def to_group(rows: Sequence[Row], record_pairs: Sequence[tuple[Experience, Experience]]) -> GroupInsert:
    """Assemble one group from its rows and from what `to_records` returned for each of them."""
    first = rows[0]
    generated, filtered = zip(*record_pairs, strict=True)
    for name, default in _GROUP_DEFAULTS.items():
        if len({row.get(name, default) for row in rows}) > 1:
            raise ValueError(f"the rows of group {first['group_id']} differ in {name}")
    _check_layouts(generated)
    origin: dict[str, Any] = {name: sanitize_text(first[name]) for name in _ORIGIN if name in first}
    group_type = WrittenGroup if first.get("written") else Group
    group = group_type(id=first["group_id"], experiences=generated, priority=first.get("group_priority", 0.0))
    reasons = [sanitize_text(row.get("dropped_by", "")) or None for row in rows]
    if first.get("split") == "eval":
        return GroupInsert(group, evaluation=True, **origin)
    if not any(reasons) and not any("verdict" in row for row in rows):
        return GroupInsert(group, **origin)
    group_reason = max(reasons, key=reasons.count) if all(reasons) else None
    return GroupInsert(group, FilterResult(filtered, reasons, group_reason, group.priority, {}, _IMPORTED), **origin)


def _check_layouts(records: Sequence[Experience]) -> None:
    try:
        for positions in episode_positions(records):
            for call in conversations(records[position] for position in positions) or ():
                if not all(isinstance(message["role"], str) for message in call.messages):
                    raise ValueError("a role is not text")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"message_layout is not as `rollbook export` writes it ({error})") from error


def _needs_exact_copy(name: str, text: str) -> bool:
    """Return whether a text has characters that a file cannot hold, or is empty where CSV would read it as None."""
    return sanitize_text(text) != text or (not text and getattr(Experience, name) is None)


def _parse_cell(name: str, value: object) -> object:
    kind = COLUMNS[name]
    if kind is str:
        if not isinstance(value, str):
            raise ValueError(f"{name} must be text, not {value!r:.80}")
        return value
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            expected = "a number, written as 1234.5" if kind in (int, float) else "JSON"
            raise ValueError(f"{name} must be {expected}, not {value!r:.80}") from None
    if kind in (int, float) and (isinstance(value, bool) or not isinstance(value, int | float)):
        raise ValueError(f"{name} must be a number, not {value!r:.80}")
    if kind is int and isinstance(value, float) and value.is_integer():  # pandas makes floats of a column with gaps.
        return int(value)
    return value


def _encode_input(name: str, array: np.ndarray) -> Row:
    return {"name": name, "dtype": array.dtype.str, "shape": list(array.shape), "data": array.tobytes()}


def _decode_inputs(entries: Any, array_cache: dict[object, np.ndarray]) -> dict[str, np.ndarray]:
    inputs = {}
    try:
        for entry in entries:
            data = base64.b64decode(entry["data"], validate=True) if isinstance(entry["data"], str) else entry["data"]
            key = entry["dtype"], tuple(entry["shape"]), data
            if key not in array_cache:
                array_cache[key] = frozen(np.frombuffer(data, str(entry["dtype"])).reshape(entry["shape"]).copy())
            inputs[entry["name"]] = array_cache[key]
    except (TypeError, ValueError, KeyError, SyntaxError) as error:
        raise ValueError(f"inputs must be a list of name, dtype, shape and data that agree ({error})") from error
    return inputs
