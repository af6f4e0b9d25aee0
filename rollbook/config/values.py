"""The kinds of value that config keys take."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


def _file_or_function(value: Any) -> Any:
    if not isinstance(value, str | Path | dict):
        raise ValueError(f"expected a file's path or {{name: ..., option: value}}, not {value!r:.60}.")
    return value


Purpose = Literal["rollouts", "sft", "preference"]  # of the rows of `tasks.path`
Component = Any  # a name or {name: ..., option: value}; `plugins` checks it and words the errors
Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**31)]
Count = Annotated[Whole, Field(ge=1)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Seconds = Annotated[Real, Field(gt=0, le=1e7)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Source = Annotated[Path | dict[str, Any], BeforeValidator(_file_or_function)]
