"""Pace a polling loop, and log what it is waiting for when the wait grows long."""

import logging
import math
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

FIRST_LOG_SECONDS = 15.0
LOG_INTERVAL_SECONDS = 30.0


class Poller:
    """Tracks one wait. In its methods, `waiting_for` is a noun phrase for the log, or a function that returns one."""

    def __init__(self, timeout: float | None = None) -> None:
        self._started = time.monotonic()
        self._deadline = math.inf if timeout is None else self._started + timeout
        self._next_log_time = self._started + FIRST_LOG_SECONDS

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    def next_delay(self, waiting_for: str | Callable[[], str]) -> float:
        """Return the seconds to sleep before the next poll. They start low, for latency, and grow to save load."""
        now = time.monotonic()
        waited = now - self._started
        if now >= self._next_log_time:
            self._next_log_time = now + LOG_INTERVAL_SECONDS
            subject = waiting_for if isinstance(waiting_for, str) else waiting_for()
            log.warning("Still waiting after %.0f s for %s", waited, subject)
        max_delay = 0.05 if waited < 30 else 0.5
        return max(0.0, min(0.005 + waited / 20, max_delay, self._deadline - now))

    def sleep(self, waiting_for: str | Callable[[], str]) -> None:
        time.sleep(self.next_delay(waiting_for))
