"""One process's membership of a run."""

import asyncio
import logging
import os
import threading
import uuid
from collections.abc import Callable
from typing import Any, Self

from rollbook.buffer.control import roster, state
from rollbook.buffer.control.plan import Plan
from rollbook.buffer.storages.base import Storage, T
from rollbook.errors import RollbookError, StorageError

log = logging.getLogger(__name__)

HEARTBEAT = 2.0


class Worker:
    """Joins on entry, sends heartbeats that say what it is `doing`, and frees what it holds on exit."""

    def __init__(
        self, storage: Storage, role: str, plan: Plan, settings: dict[str, dict[str, Any]], id: str | None = None
    ) -> None:
        self.storage, self.plan, self.id = storage, plan, id or uuid.uuid4().hex
        self.doing = "starting"
        self.stopping = threading.Event()  # set from outside, to ask for a clean stop
        start = roster.process_start(os.getpid()) or 0.0
        self._identity = roster.Identity(self.id, role, roster.this_host(), os.getpid(), start)
        self._settings, self._left = settings, threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        if self.plan.where:
            self.storage.check_condition(self.plan.where)
        self.storage.write(roster.join, self._identity, self._settings)
        self._heart.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._left.set()
        if not isinstance(error, StorageError):
            self._heart.join()
            self.storage.write(roster.leave, self.id)

    async def write(self, transaction: Callable[..., T], *arguments: Any, durable: bool = True) -> T:
        """Run a transaction without holding up the event loop."""
        return await asyncio.to_thread(self.storage.write, transaction, *arguments, durable=durable)

    def halt(self, reason: str) -> RollbookError:
        """Tell the other workers that the run cannot go on, and return the error for this one to raise."""
        self.storage.write(state.put, state.HALTED, reason)
        return RollbookError(reason)

    def progress(self, step: int) -> str:
        """Such as `3/40`, or the step alone if the run's length is not known."""
        total = self.plan.expected_steps(self.storage.read(state.get, state.TASK_COUNT))
        # A run that is resumed with more epochs takes longer than planned if it had ended on a short batch.
        return f"{step}/{max(step, total)}" if total else str(step)

    def report_on(self, role: str) -> str:
        return self.storage.write(roster.describe, role, durable=False)

    def _beat(self) -> None:
        while not self._left.wait(HEARTBEAT):
            try:
                self.storage.write(roster.beat, self._identity, self.doing, durable=False)
            except StorageError as error:
                log.warning("no heartbeat: %s", error)
