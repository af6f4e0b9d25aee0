"""The data that flows through a run.

A workflow runs one or more episodes on a `Task`. Each call to the policy in an episode yields one `Experience`, which
is also called a record. The records of one task's episodes form a `Group`. The explorer writes groups to the buffer,
and the trainer reads them from it.

The classes come first, then the functions that work on records, and last the validation of their fields.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeVar, cast, get_args

import numpy as np

from rollbook.utils.token_arrays import TokenArray, expand, frozen, intern_tokens, without_leading_zeros

FinishReason = Literal["stop", "length", "abort", "error"]
TruncateStatus = Literal["prompt_truncated", "response_truncated"]
T = TypeVar("T")

EXPERT = "expert"  # The name of the dataset in `trainer.expert`. The ids of its groups start with it.
MAX_GROUP_RECORDS = 100_000
MAX_INFO_DEPTH = 64
MAX_INTEGER_DIGITS = 4300  # By default, Python converts no longer integer to text or back.
TOKEN_ARRAYS = {  # The fields of `Experience` that have one entry per token, and their dtypes.
    "tokens": np.int32,
    "action_mask": np.bool_,
    "logprobs": np.float32,
    "token_versions": np.int32,
    "step_rewards": np.float32,
}


@dataclass(frozen=True, kw_only=True)
class Task:
    """One row of a dataset, which a workflow is asked to solve.

    `prompt` and `answer` are the values of their columns, and `row` is the whole row. If the row also has a system
    prompt, images or videos, `prompt` is a list of messages that includes them.
    """

    id: str = ""  # The dataset and the row, such as "train:3".
    prompt: Any = None  # Text, or a list of messages.
    answer: Any = None  # What a reward compares the response with.
    row: Mapping[str, Any] = field(default_factory=dict)  # Every column of the dataset's row.
    tools: Sequence[Mapping[str, Any]] = ()  # The OpenAI tool schemas in the row's `tools` column.
    workflow: str | None = None  # The workflow for this row, if it overrides the config's.
    # The columns that are null or contain a null field, with None in those places. `row` may omit them, but rewards
    # that were written for TRL expect every column.
    with_nulls: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DatasetTask(Task):
    """A task that was read from one of the run's datasets."""

    source: str  # The name of its entry in `tasks.sources` or `evaluation.sets`, or else `train` or `eval`.


@dataclass(frozen=True, kw_only=True, eq=False)
class Experience:
    """One call to the policy: the context, the tokens that the policy sampled, and how the call ended.

    A record is immutable, and its fields are validated and copied on construction. The per-token arrays all have the
    same length T, and `logprobs[t]` is the logprob of `tokens[t]` given the tokens before it. The turns of an episode
    share one copy of their context in memory, so the arrays are properties that expand it.

    `finish_reason` is the API's word for the ending, `stop_reason` is its exact cause, and `truncate_status` says
    whether the prompt or the response hit a token limit. docs/records.md has the full reference.
    """

    tokens: np.ndarray  # [T] The context, followed by the sampled tokens.
    action_mask: np.ndarray  # [T] True for the tokens that the policy sampled in this call.
    finish_reason: FinishReason  # One of "stop", "length", "abort" and "error".
    logprobs: np.ndarray | None = None  # [T] The sampler's logprobs, or None for offline data.
    truncate_status: TruncateStatus | None = None  # It is always set when `finish_reason` is "length".
    stop_reason: str | None = None  # The exact cause of the ending, such as "eos" or "max_model_len".
    reward: float | None = None  # The episode's reward, or None if the episode was not scored.
    priority: float | None = None  # An operator may set it. A group takes the highest among its records.
    policy_version: int | None = None  # The oldest version of the weights that sampled any of the tokens.
    token_versions: np.ndarray | None = None  # [T] The version of the weights that sampled each token.
    step_rewards: np.ndarray | None = None  # [T] The reward for each step of the episode, at the step's last token.
    temperature: float = 1.0  # The trainer computes logprobs with the same temperature, top_p and top_k.
    top_p: float = 1.0  # The sampler's top-p. 1 disables it.
    top_k: int = 0  # The sampler's top-k. 0 disables it.
    prompt: str = ""  # The context as text. From the second turn on, it holds only the new text.
    response: str = ""  # The sampled text, with its stop string but without an EOS token.
    task_id: str | None = None  # The `id` of the task.
    episode_id: str | None = None  # A record without one is an episode by itself.
    turn: int = 0  # The call's position in its episode, counted from 0.
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # Other policy inputs, such as images.
    info: dict[str, Any] = field(default_factory=dict)  # Any JSON.
    # The roles and order of the call's messages, as conversation.py encodes them. Only `replace` sets it. It is no
    # dataclass field, so that `Experience(**dataclasses.asdict(record))` is still an equal record.
    message_layout = cast(str | None, None)

    def __post_init__(self) -> None:
        _validate(self, _ARGUMENTS)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy of the record with these fields changed."""
        if unknown := changes.keys() - FIELDS:
            raise TypeError(f"Experience has no field {', '.join(sorted(unknown))}")
        copy = construct_unchecked(type(self), {**vars(self), **changes})
        _validate(copy, {*changes, "info"})  # Validation copies `info`, which is the only mutable field.
        return copy

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Experience):
            return False
        return all(values_equal(getattr(self, name), getattr(other, name)) for name in _ARGUMENTS)


_ARGUMENTS = tuple(spec.name for spec in fields(Experience))
FIELDS = (*_ARGUMENTS, "message_layout")


@dataclass(frozen=True, kw_only=True)
class Group:
    """The records that share an advantage baseline. A group is always stored, filtered and read as a whole."""

    id: str  # It is unique in a buffer, and has 1 to 512 printable characters.
    experiences: Sequence[Experience]  # The records of all the group's episodes.
    priority: float = 0.0  # The `priority` read strategy favours groups with a higher one.

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not 0 < len(self.id) <= 512 or not self.id.isprintable():
            raise ValueError(f"a group's id must be 1 to 512 printable characters, not {self.id!r:.80}")
        records = tuple(self.experiences)
        if not 0 < len(records) <= MAX_GROUP_RECORDS:
            raise ValueError(f"group {self.id} must hold 1 to {MAX_GROUP_RECORDS:,} records, not {len(records):,}")
        if not all(isinstance(record, Experience) for record in records):
            raise TypeError(f"group {self.id} must hold Experience records only")
        vars(self).update(experiences=records, priority=require_finite("priority", self.priority))


@dataclass(frozen=True, kw_only=True)
class WrittenGroup(Group):
    """An example to imitate in a run that trains on rollouts. It is from `trainer.expert`, or an operator added it."""


def source_of(task: Task) -> str | None:
    """Return the name of the dataset that a task came from, or None if the task was made by hand."""
    return task.source if isinstance(task, DatasetTask) else None


def episode_positions(records: Sequence[Experience]) -> list[list[int]]:
    """Split records into episodes. Return, for each episode, the indices of its records in turn order."""
    episodes: dict[str | int, list[int]] = defaultdict(list)
    for position, record in enumerate(records):
        episodes[position if record.episode_id is None else record.episode_id].append(position)
    return [sorted(positions, key=lambda position: records[position].turn) for positions in episodes.values()]


def episode_reward(records: Iterable[Experience]) -> float | None:
    """Return the reward of an episode, which is the reward of the last of its records that has one."""
    rewards = [record.reward for record in records if record.reward is not None]
    return rewards[-1] if rewards else None


def episode_rewards(records: Sequence[Experience]) -> list[float | None]:
    """Return the reward of each episode of a group."""
    return [episode_reward(records[position] for position in positions) for positions in episode_positions(records)]


def token_count(record: Experience) -> int:
    """Return `len(record.tokens)` without expanding a context that the record shares with earlier turns."""
    return len(vars(record)["tokens"])


def construct_unchecked(cls: type[T], values: dict[str, Any]) -> T:
    """Build an `Experience` or a `Group` from values that have already been validated. It keeps the dictionary."""
    instance = object.__new__(cls)
    object.__setattr__(instance, "__dict__", values)
    return instance


def values_equal(left: object, right: object) -> bool:
    """Return whether two values of a record's field are equal. Unlike `==`, this also compares arrays."""
    if left is right:
        return True
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return np.array_equal(np.asarray(left), np.asarray(right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(values_equal(left[key], right[key]) for key in left)
    return left == right


def compact(name: str, array: np.ndarray, episode_id: str | None) -> TokenArray:
    """Return the per-token field `name` in the form that a record holds, which does not repeat a long context."""
    return intern_tokens(array, episode_id) if name == "tokens" else without_leading_zeros(array)


def _expanding_property(name: str) -> property:
    """Return a property that presents the compact per-token field `name` as a plain array."""

    def read(record: Experience) -> np.ndarray | None:
        return expand(record.__dict__[name])

    def write(record: Experience, value: object) -> None:  # Only `__init__` gets here, because the class is frozen.
        record.__dict__[name] = value

    return property(read, write)


for _name in TOKEN_ARRAYS:
    setattr(Experience, _name, _expanding_property(_name))


def _validate(record: Experience, names: Collection[str]) -> None:
    """Check and convert the named fields of a new record in place, and then check that all its fields agree."""
    values = vars(record)
    for name in names:
        if values[name] is not None or name not in _OPTIONAL_FIELDS:
            values[name] = _CONVERTERS[name](name, values[name])
    length = token_count(record)
    for name in TOKEN_ARRAYS:
        if (array := values[name]) is None:
            continue
        if len(array) != length:
            raise ValueError(f"{name} has {len(array)} entries, but there are {length} tokens")
        if name in names:
            values[name] = compact(name, array, record.episode_id)
    if record.finish_reason == "length" and record.truncate_status is None:
        values["truncate_status"] = "response_truncated"
    if record.temperature < 0 or not 0 < record.top_p <= 1:
        raise ValueError(f"temperature must be >= 0 and top_p in (0, 1], not {record.temperature} and {record.top_p}")


def require_finite(name: str, value: Any) -> float:
    """Return `value` as a float, or raise ValueError if it is NaN, infinite or not a number."""
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):  # This accepts NumPy and torch scalars too.
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{name} must be a finite number, not {value!r:.80}")


def _as_count(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**31:
        raise ValueError(f"{name} must be a whole number from 0 to 2**31 - 1, not {value!r:.80}")
    return int(value)


def _as_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {value!r:.80}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r:.80}")
    return value


def _as_token_array(name: str, value: object) -> np.ndarray:
    original = np.asarray(value)
    if original.ndim != 1 or original.dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(f"{name} must be a one-dimensional array of numbers, not {value!r:.80}")
    dtype = TOKEN_ARRAYS[name]
    with np.errstate(all="ignore"):
        array: np.ndarray = original.astype(dtype)
    if dtype is np.float32:
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity")
    elif original.dtype != dtype and not np.array_equal(array, original):
        raise ValueError(f"{name} holds values that are not {array.dtype}")
    if dtype is np.int32 and array.size and array.min() < 0:
        raise ValueError(f"{name} holds a negative number")
    return frozen(array)


def _as_inputs(name: str, value: object) -> dict[str, np.ndarray]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map names to arrays, not {value!r:.80}")
    arrays = {}
    for key, array_like in value.items():
        array = np.asarray(array_like)
        if not isinstance(key, str) or not key.isprintable() or array.dtype.kind not in _NUMERIC_KINDS:
            raise ValueError(f"{name} must map names to arrays of numbers, but {key!r} holds {array.dtype}")
        # An array that nothing can change is not copied, so that the turns of an episode share an image.
        can_change = array.flags.writeable or array.base is not None
        arrays[key] = frozen(array.copy()) if can_change else array
    return arrays


def as_json(name: str, value: object, depth: int = 0) -> Any:
    """Return a deep copy of a dictionary that uses only JSON's types. Raise ValueError if JSON cannot represent it."""
    if depth == 0 and not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dictionary, not {value!r:.80}")
    if depth > MAX_INFO_DEPTH:
        raise ValueError(f"{name.partition('.')[0]} is nested more than {MAX_INFO_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, int) and abs(value) >= _INTEGER_LIMIT:
        raise ValueError(f"{name} holds an integer of more than {MAX_INTEGER_DIGITS:,} digits")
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


_INTEGER_LIMIT = 10**MAX_INTEGER_DIGITS
_NUMERIC_KINDS = "biuf"  # NumPy's codes for bool, int, unsigned int and float.
_OPTIONAL_FIELDS = {spec.name for spec in fields(Experience) if spec.default is None} | {"message_layout"}
_CHOICES = {"finish_reason": get_args(FinishReason), "truncate_status": get_args(TruncateStatus)}
# A converter takes a field's name and value. It returns the value to keep, or raises a ValueError that names the field.
_CONVERTERS: dict[str, Callable[[str, object], object]] = {
    **dict.fromkeys(FIELDS, _as_text),  # A field is text unless it is listed below.
    **dict.fromkeys(TOKEN_ARRAYS, _as_token_array),
    **dict.fromkeys(("reward", "priority", "temperature", "top_p"), require_finite),
    **dict.fromkeys(("policy_version", "top_k", "turn"), _as_count),
    "inputs": _as_inputs,
    "info": as_json,
}
