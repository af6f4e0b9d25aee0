"""The record that explorers write and trainers read, and the group of records that share a baseline.

What a workflow is asked to do.
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args

import numpy as np

from rollbook.utils.token_arrays import CompactArray, expand, intern_tokens, without_leading_zeros
from rollbook.utils.token_arrays import frozen as frozen


@dataclass(frozen=True, kw_only=True)
class Task:
    """One row of a task file. `prompt` and `answer` are as read, and `row` is the whole row.

    If the row also has a system prompt, images or videos, `prompt` is a list of messages that holds them.
    """

    id: str = ""
    prompt: Any = None
    answer: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Mapping[str, Any]] = ()  # the OpenAI schemas in the row's `tools` column
    workflow: str | None = None  # in place of the config's
    # The columns that are null or hold a null field, with None in those places. `row` may leave them out.
    with_nulls: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DatasetTask(Task):
    """A task that was read from one of the run's datasets."""

    source: str  # The name of its entry in `tasks.sources` or `evaluation.sets`, or else `train` or `eval`.


def source_of(task: Task) -> str | None:
    """Return the name of the dataset that a task came from, or None if the task was made by hand."""
    return task.source if isinstance(task, DatasetTask) else None


def is_expert_group(group_id: str) -> bool:
    """Return whether a group is an example from `trainer.expert`. The stored format records that in the id alone."""
    return group_id.startswith(f"{EXPERT}:")


FinishReason = Literal["stop", "length", "abort", "error"]
TruncateStatus = Literal["prompt_truncated", "response_truncated"]

EXPERT = "expert"  # the name of the set in `trainer.expert`, with which its groups' ids start
MAX_GROUP_RECORDS = 100_000
MAX_INFO_DEPTH = 64
TOKEN_ARRAYS = {
    "tokens": np.int32,
    "action_mask": np.bool_,
    "logprobs": np.float32,
    "token_versions": np.int32,
    "step_rewards": np.float32,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Experience:
    """One call of a policy: its context, what it chose, and how the call ended.

    The per-token arrays share one axis: `logprobs[t]` scores `tokens[t]` given what precedes it. They are copied on
    construction and are read-only. A long context is held only once for all the turns of an episode (token_arrays.py).
    docs/records.md describes each field.
    """

    tokens: np.ndarray
    action_mask: np.ndarray
    finish_reason: FinishReason
    logprobs: np.ndarray | None = None
    truncate_status: TruncateStatus | None = None
    stop_reason: str | None = None
    reward: float | None = None
    priority: float | None = None
    policy_version: int | None = None
    token_versions: np.ndarray | None = None
    step_rewards: np.ndarray | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    prompt: str = ""
    response: str = ""
    task_id: str | None = None
    episode_id: str | None = None
    turn: int = 0
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check(FIELDS)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with these fields changed."""
        if unknown := changes.keys() - FIELDS:
            raise TypeError(f"Experience has no field {', '.join(sorted(unknown))}")
        copy = construct_unchecked(type(self), {**vars(self), **changes})
        copy._check({*changes, "info"})  # `info` is the one mutable field, so the copy gets its own
        return copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experience) and all(values_equal(getattr(self, n), getattr(other, n)) for n in FIELDS)

    def _check(self, names: Collection[str]) -> None:
        values = vars(self)
        for name in names:
            if values[name] is not None or name not in _OPTIONAL:
                values[name] = _CONVERTERS[name](name, values[name])
        length = len(values["tokens"])
        for name in TOKEN_ARRAYS:
            if (array := values[name]) is None:
                continue
            if len(array) != length:
                raise ValueError(f"{name} has {len(array)} entries, but there are {length} tokens")
            if name in names:
                values[name] = compact(name, array, self.episode_id)
        if self.finish_reason == "length" and self.truncate_status is None:
            values["truncate_status"] = "response_truncated"
        if self.temperature < 0 or not 0 < self.top_p <= 1:
            raise ValueError(f"temperature must be >= 0 and top_p in (0, 1], not {self.temperature} and {self.top_p}")


@dataclass(frozen=True, kw_only=True)
class Group:
    """The records that share a baseline. A group is stored, filtered and read whole."""

    id: str
    experiences: Sequence[Experience]
    priority: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not 0 < len(self.id) <= 512 or not self.id.isprintable():
            raise ValueError(f"a group's id must be 1 to 512 printable characters, not {self.id!r:.80}")
        records = tuple(self.experiences)
        if not 0 < len(records) <= MAX_GROUP_RECORDS:
            raise ValueError(f"group {self.id} must hold 1 to {MAX_GROUP_RECORDS:,} records, not {len(records):,}")
        if not all(isinstance(record, Experience) for record in records):
            raise TypeError(f"group {self.id} must hold Experience records only")
        vars(self).update(experiences=records, priority=require_finite("priority", self.priority))


def episode_positions(records: Sequence[Experience]) -> list[list[int]]:
    """The positions of each episode's records, in turn order. A record with no `episode_id` stands alone."""
    found: dict[str | int, list[int]] = {}
    for position, record in enumerate(records):
        found.setdefault(position if record.episode_id is None else record.episode_id, []).append(position)
    return [sorted(positions, key=lambda position: records[position].turn) for positions in found.values()]


def episode_reward(records: Iterable[Experience]) -> float | None:
    """The reward of one episode's records: that of the last turn which has one."""
    rewards = [record.reward for record in records if record.reward is not None]
    return rewards[-1] if rewards else None


def construct_unchecked(cls: type[Any], values: Mapping[str, Any]) -> Any:
    """Build a record or a group, unchecked, from values that have been validated before."""
    instance = object.__new__(cls)
    vars(instance).update(values)
    return instance


def values_equal(left: Any, right: Any) -> bool:
    """Whether two values of one field are equal."""
    if left is right:
        return True
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return np.array_equal(left, right)
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(values_equal(left[key], right[key]) for key in left)
    return bool(left == right)


def compact(name: str, array: np.ndarray, episode_id: str | None) -> np.ndarray | CompactArray:
    """Return a per-token field in the form in which a record holds it."""
    return intern_tokens(array, episode_id) if name == "tokens" else without_leading_zeros(array)


def _expanding_property(name: str) -> property:
    def read(record: Experience) -> np.ndarray | None:
        return expand(record.__dict__[name])

    def write(record: Experience, value: Any) -> None:  # Only `__init__` gets here, because the class is frozen.
        record.__dict__[name] = value

    return property(read, write)


def require_finite(name: str, value: Any) -> float:
    """`value` as a float. NaN, infinity and things that are no number are refused."""
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):  # which also takes NumPy's and torch's scalars
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{name} must be a finite number, not {value!r:.80}")


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**31:
        raise ValueError(f"{name} must be a whole number from 0 to 2**31 - 1, not {value!r:.80}")
    return int(value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {value!r:.80}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r:.80}")
    return value


def _per_token(name: str, value: Any) -> np.ndarray:
    given, dtype = np.asarray(value), TOKEN_ARRAYS[name]
    if given.ndim != 1 or given.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a one-dimensional array of numbers, not {value!r:.80}")
    with np.errstate(all="ignore"):
        array: np.ndarray = given.astype(dtype)
    if dtype is np.float32:
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity")
    elif given.dtype != dtype and not np.array_equal(array, given):
        raise ValueError(f"{name} holds values that are not {array.dtype}")
    if dtype is np.int32 and array.size and array.min() < 0:
        raise ValueError(f"{name} holds a negative number")
    return frozen(array)


def _inputs(name: str, value: Any) -> dict[str, np.ndarray]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map names to arrays, not {value!r:.80}")
    arrays = {}
    for key, given in value.items():
        array = np.asarray(given)
        if not isinstance(key, str) or not key.isprintable() or array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must map names to arrays of numbers, but {key!r} holds {array.dtype}")
        if array.flags.writeable or array.base is not None:  # a frozen array, an image say, is shared between records
            array = frozen(array.copy())
        arrays[key] = array
    return arrays


def as_json(name: str, value: Any, depth: int = 0) -> Any:
    """A copy of a dictionary in JSON's types. What JSON cannot hold is refused."""
    if depth == 0 and not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dictionary, not {value!r:.80}")
    if depth > MAX_INFO_DEPTH:
        raise ValueError(f"{name.partition('.')[0]} is nested more than {MAX_INFO_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return require_finite(name, value)
    if isinstance(value, list | tuple):
        return [as_json(name, item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        keys = (key if isinstance(key, str) else json.dumps(as_json(name, key, depth + 1)) for key in value)
        return {key: as_json(f"{name}.{key}", item, depth + 1) for key, item in zip(keys, value.values(), strict=True)}
    raise ValueError(f"{name} must be JSON, but holds a {type(value).__name__}")


FIELDS = tuple(each.name for each in fields(Experience))
_OPTIONAL = {each.name for each in fields(Experience) if each.default is None}
_CHOICES = {"finish_reason": get_args(FinishReason), "truncate_status": get_args(TruncateStatus)}
_CONVERTERS: dict[str, Any] = {
    **dict.fromkeys(FIELDS, _text),
    **dict.fromkeys(TOKEN_ARRAYS, _per_token),
    **dict.fromkeys(("reward", "priority", "temperature", "top_p"), require_finite),
    **dict.fromkeys(("policy_version", "top_k", "turn"), _count),
    "inputs": _inputs,
    "info": as_json,
}
for _name in TOKEN_ARRAYS:
    setattr(Experience, _name, _expanding_property(_name))
