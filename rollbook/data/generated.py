"""Tasks that come from a function rather than a file."""

from collections.abc import Iterator
from typing import Any

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import as_json

MAX_ROWS = 10_000_000


def seeds(count: int, first: int = 0) -> Iterator[dict[str, int]]:
    """For environments and games that make their own problems."""
    return ({"seed": seed} for seed in range(first, first + count))


def generate_rows(spec: plugins.Spec) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number, from 1."""
    function, options = plugins.check("tasks", spec)
    try:
        for number, row in enumerate(function(**options), 1):
            if number > MAX_ROWS:
                raise ValueError(f"it gives more than {MAX_ROWS:,} rows")
            yield number, as_json(f"row {number}", row)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The tasks {plugins.label('tasks', spec)} failed: {plugins.describe_failure(error)}"
        ) from error
