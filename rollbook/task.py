"""What a workflow is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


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
