"""JSON Lines, or one JSON list, a row at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook.data import json_array
from rollbook.errors import ConfigError

MAX_LINE_CHARACTERS = 64 * 2**20


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are passed over."""
    number, is_list = 0, False
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_list = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            if is_list:
                for number, row in json_array.rows_in(file, MAX_LINE_CHARACTERS):
                    yield number, row
                return
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise ValueError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
                if line.strip():
                    row = json.loads(line)
                    if not isinstance(row, dict):
                        raise ValueError(f"it holds a {type(row).__name__}")
                    yield number, row
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            number, cause = (error.lineno, error.msg) if is_list else (number, f"{error.msg} at column {error.colno}")
        raise ConfigError(
            f"{path}, line {max(1, number)}: {cause}. Write one whole JSON object a line, or one list of objects."
        ) from error
