"""Polling that says what it waits for."""

import logging
import math
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

FIRST_NOTICE = 15.0
NOTICE_EVERY = 30.0


class Poller:
    """One stretch of waiting. It paces the polls, and logs the cause when the wait grows long."""

    def __init__(self, timeout: float | None = None) -> None:
        self._began = time.monotonic()
        self._deadline = math.inf if timeout is None else self._began + timeout
        self._notice = self._began + FIRST_NOTICE

    @property
    def over(self) -> bool:
        return time.monotonic() >= self._deadline

    def pause(self, cause: str | Callable[[], str]) -> float:
        """Seconds to sleep before the next poll: few at first, for latency, then more, to spare the other side."""
        now = time.monotonic()
        waited = now - self._began
        if now >= self._notice:
            self._notice = now + NOTICE_EVERY
            log.warning("waiting %.0f s for %s", waited, cause if isinstance(cause, str) else cause())
        return max(0.0, min(0.005 + waited / 20, 0.05 if waited < 30 else 0.5, self._deadline - now))

    def sleep(self, cause: str | Callable[[], str]) -> None:
        time.sleep(self.pause(cause))
