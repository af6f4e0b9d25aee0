"""`rollbook doctor`: checks a stored run for common RL problems. docs/inspecting.md lists the thresholds."""

from collections.abc import Iterator

from rollbook.analysis.doctor.checks import CHECKS as CHECKS
from rollbook.analysis.doctor.context import Finding, RunStats
from rollbook.buffer.storages.base import Storage


def run_checks(storage: Storage) -> Iterator[Finding | None]:
    """Yield the result of each check as soon as it is known. None means that the check passed."""
    stats = RunStats(storage)
    for check in CHECKS:
        yield check(stats)
