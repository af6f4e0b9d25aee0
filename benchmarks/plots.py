"""Draw the figures of docs/learning.md."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

COLORS = "#1f6fb4", "#d9730d"


@contextlib.contextmanager
def panels(path: Path, count: int, columns: int) -> Iterator[list[Axes]]:
    """Yield `count` empty panels, and save them as one image when the block ends."""
    rows = math.ceil(count / columns)
    figure, grid = pyplot.subplots(rows, columns, figsize=(9, 0.6 + 5.4 * rows / columns), layout="constrained")
    used, spare = list(grid.flat)[:count], list(grid.flat)[count:]
    for axes in spare:
        axes.remove()
    for axes in used:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    yield used
    figure.savefig(path, dpi=100)
    print(f"\nThe figure is in {path}.")
