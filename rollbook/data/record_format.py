"""A whole record as a row of plain values, and back. The record is as generated, with its verdict beside it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any, get_args

import numpy as np

from rollbook.buffer.filter_result import CHANGEABLE, FilterResult, changed_fields
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.write import GroupInsert
from rollbook.experience import FIELDS, TOKEN_ARRAYS, Experience, Group, frozen
from rollbook.utils.text import sanitize_text

IMPORTED = "imported"  # no operators have this signature, so a trainer screens such groups with its own

Row = dict[str, Any]


def _kind(name: str, annotation: Any) -> Any:
    special = {**TOKEN_ARRAYS, "inputs": "inputs", "info": "json"}
    if name in special:
        return special[name]
    allowed = (annotation, *get_args(annotation))
    return next((kind for kind in (float, int) if kind in allowed), str)


_OF_FIELDS = {each.name: _kind(each.name, each.type) for each in fields(Experience)}
_FIRST = ("task_id", "episode_id", "turn", "prompt", "response", "reward", "finish_reason")  # what people read
COLUMNS = {
    **dict.fromkeys(("group_id", "split"), str),
    **{name: _OF_FIELDS[name] for name in _FIRST},
    "dropped_by": str,
    **{name: kind for name, kind in _OF_FIELDS.items() if name not in TOKEN_ARRAYS},
    "group_priority": float,
    "verdict": "json",  # the fields that operators changed
    "exact": "json",  # the texts that their own columns cannot hold as they are
    **TOKEN_ARRAYS,
}
REQUIRED = ("group_id", *(each.name for each in fields(Experience) if each.default is each.default_factory is MISSING))


def rows_of(stored: StoredGroup, positions: Iterable[int]) -> Iterator[Row]:
    reasons = stored.dropped_by
    for position in positions:
        record, judged = stored.generated[position], stored.judged[position]
        row = {name: getattr(record, name) for name in FIELDS}
        texts = {name: value for name, value in row.items() if isinstance(value, str)}
        exact = {name: text for name, text in texts.items() if sanitize_text(text) != text or _looks_absent(name, text)}
        yield row | {
            **{name: sanitize_text(text) for name, text in exact.items()},
            "group_id": stored.row["id"],
            "split": "eval" if stored.evaluation else "train",
            "group_priority": stored.row["priority"],
            "dropped_by": reasons[position],
            "inputs": [_input_row(name, array) for name, array in record.inputs.items()],
            "verdict": changed_fields(record, judged) or None,
            "exact": exact or None,
        }


def records_of(row: Row, arrays: dict[Any, np.ndarray]) -> tuple[Experience, Experience]:
    """A row's record as generated, and as operators left it. `arrays` shares equal inputs within a group."""
    values = {name: row[name] for name in FIELDS if name in row}
    exact, changes = row.get("exact", {}), row.get("verdict", {})
    if not isinstance(exact, Mapping) or not all(_OF_FIELDS.get(name) is str for name in exact):
        raise ValueError("exact must map the names of text fields to their values")
    if not isinstance(changes, Mapping) or changes.keys() - CHANGEABLE:
        raise ValueError(f"verdict must be a JSON object with some of {', '.join(CHANGEABLE)}")
    if row.get("split", "train") not in ("train", "eval"):
        raise ValueError(f"split must be train or eval, not {row['split']!r:.80}")
    values.update(exact, inputs=_inputs(row.get("inputs", []), arrays))
    record = Experience(**values)
    judged = record.replace(**changes) if changes else record
    if (judged.action_mask > record.action_mask).any():
        raise ValueError("verdict unmasks tokens that the policy did not choose")
    return record, judged


def entry_of(rows: Sequence[Row], records: Sequence[tuple[Experience, Experience]]) -> GroupInsert:
    """One group's rows, and what `records_of` made of each."""
    first = rows[0]
    generated, judged = zip(*records, strict=True)
    if len({(row.get("split", "train"), row.get("group_priority", 0.0)) for row in rows}) > 1:
        raise ValueError(f"the rows of group {first['group_id']} differ in split or group_priority")
    group = Group(id=first["group_id"], experiences=generated, priority=first.get("group_priority", 0.0))
    reasons = [sanitize_text(row.get("dropped_by", "")) or None for row in rows]
    if first.get("split") == "eval":
        return GroupInsert(group, evaluation=True)
    if not any(reasons) and not any("verdict" in row for row in rows):
        return GroupInsert(group)
    whole = max(reasons, key=reasons.count) if all(reasons) else None
    return GroupInsert(group, FilterResult(judged, reasons, whole, group.priority, {}, IMPORTED))


def _looks_absent(name: str, text: str) -> bool:
    """In CSV, an empty cell stands for a field's default."""
    return not text and getattr(Experience, name) is None


def _input_row(name: str, array: np.ndarray) -> Row:
    return {"name": name, "dtype": array.dtype.str, "shape": list(array.shape), "data": array.tobytes()}


def _inputs(rows: Any, arrays: dict[Any, np.ndarray]) -> dict[str, np.ndarray]:
    named = {}
    try:
        for row in rows:
            key = row["dtype"], tuple(row["shape"]), row["data"]
            if key not in arrays:
                arrays[key] = frozen(np.frombuffer(row["data"], str(row["dtype"])).reshape(row["shape"]).copy())
            named[row["name"]] = arrays[key]
    except (TypeError, ValueError, KeyError, SyntaxError) as error:
        raise ValueError(f"inputs must be a list of name, dtype, shape and data that agree ({error})") from error
    return named
