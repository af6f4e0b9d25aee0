"""JSON Lines, a row at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook.errors import ConfigError

MAX_LINE_CHARACTERS = 64 * 2**20


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are passed over."""
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise ValueError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
                if line.lstrip().startswith("["):
                    raise ValueError("it opens a list")
                if line.strip():
                    row = json.loads(line)
                    if not isinstance(row, dict):
                        raise ValueError(f"it holds a {type(row).__name__}")
                    yield number, row
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8 JSON Lines.") from error
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ConfigError(f"{path}, line {number}: {cause}. Each line must be one whole JSON object.") from error
