"""Let training episodes and evaluation episodes take turns on one engine, when they need different weights.

An engine holds one version of the weights. A turn admits the model calls of one kind of episode, and the next turn
starts when those calls have ended. An episode that is busy with its tools or its reward holds up nobody.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal, TypeVar, cast

import numpy as np

from rollbook.engines.base import Engine, Generation, LanguageEngine, Request

if TYPE_CHECKING:
    from rollbook.engines.game import Decision, GameEngine
    from rollbook.sync.weights import WeightsRef

T = TypeVar("T")
Kind = Literal["training", "evaluation"]

MIN_TURN_SECONDS = 0.5
MIN_IDLE_SECONDS = 0.1  # A turn ends early when it has had no call for this long, or for as long as a load takes.
_CHECK_SECONDS = 0.01


class Turns:
    """Says which kinds of episode may call the engine now. Both may, until `switch` or `close` is called."""

    def __init__(self) -> None:
        self.versions: dict[Kind, int] = {}  # the version that each kind samples from, if the engine may hold another
        self.admitted: set[Kind] = {"training", "evaluation"}
        self._waiting: dict[asyncio.Future[bool], Kind] = {}
        self._has_waiting = asyncio.Event()
        self._running: Counter[Kind] = Counter()
        self._last_call_time: dict[Kind, float] = {}
        self._turn_end_time = 0.0
        self._idle_seconds = MIN_IDLE_SECONDS

    def enter(self, kind: Kind) -> asyncio.Future[bool]:
        """Return a future that becomes True when a call may start. The caller must then call `leave`."""
        ticket = asyncio.get_running_loop().create_future()
        if kind in self.admitted:
            self._start_call(ticket, kind)
        else:
            self._waiting[ticket] = kind
            ticket.add_done_callback(self._waiting.pop)
            self._has_waiting.set()
        return ticket

    def leave(self, kind: Kind) -> None:
        self._running[kind] -= 1
        self._last_call_time[kind] = time.monotonic()

    def admit(self, kind: Kind) -> None:
        self.admitted.add(kind)
        self._last_call_time[kind] = time.monotonic()
        for ticket, waiting_kind in self._waiting.items():
            if waiting_kind == kind and not ticket.done():
                self._start_call(ticket, kind)

    def close(self, kind: Kind) -> None:
        self.admitted.discard(kind)

    async def next_waiting(self) -> Kind:
        """Wait until some call is waiting for its turn, and return the kind of the one that has waited longest."""
        while not (kinds := [kind for ticket, kind in self._waiting.items() if not ticket.done()]):
            self._has_waiting.clear()
            await self._has_waiting.wait()
        return kinds[0]

    async def switch(self, kind: Kind, load: Callable[[], Awaitable[bool]]) -> bool:
        """End the other kind's turn, and admit `kind` once `load` has loaded its weights. Return False if that fails.

        A turn lasts twice as long as the switch to it took, so switching takes at most a third of a busy engine's time.
        """
        other: Kind = "training" if kind == "evaluation" else "evaluation"
        was_admitted = other in self.admitted
        while was_admitted and time.monotonic() < self._turn_end_time and not self._is_idle(other):
            await asyncio.sleep(_CHECK_SECONDS)
        self.close(other)
        close_time = time.monotonic()
        while self._running[other]:
            await asyncio.sleep(_CHECK_SECONDS)
        load_time = time.monotonic()
        if not await load():
            return False
        now = time.monotonic()
        self._idle_seconds = max(MIN_IDLE_SECONDS, now - load_time)
        self._turn_end_time = now + max(MIN_TURN_SECONDS, 2 * (now - close_time))
        self.admit(kind)
        return True

    def _is_idle(self, kind: Kind) -> bool:
        quiet_seconds = time.monotonic() - self._last_call_time.get(kind, -math.inf)
        return not self._running[kind] and quiet_seconds >= self._idle_seconds

    def _start_call(self, ticket: asyncio.Future[bool], kind: Kind) -> None:
        self._running[kind] += 1
        ticket.set_result(True)


class EpisodeEngine(LanguageEngine):
    """The engine as one episode sees it: each call waits for the turn of the episode's kind."""

    def __init__(self, engine: Engine, turns: Turns, evaluating: bool) -> None:
        self._engine, self._turns = engine, turns
        self._kind: Kind = "evaluation" if evaluating else "training"
        self._tickets: dict[object, asyncio.Future[bool]] = {}  # of the calls that are waiting
        self._waiting_since = self._earlier_wait_seconds = 0.0
        if isinstance(engine, LanguageEngine):
            self.tokenizer, self.max_model_len = engine.tokenizer, engine.max_model_len

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._turns.versions.get(self._kind, self._engine.version)

    def seconds_waited(self) -> float:
        """Return how long the episode has waited for turns. That time does not count toward `explorer.timeout`."""
        return self._earlier_wait_seconds + (time.monotonic() - self._waiting_since if self._tickets else 0.0)

    async def generate(self, request: Request) -> Generation:
        if not await self._wait_for_turn(request):
            return Generation([], [], [], "abort", "abort")
        try:
            return await cast(LanguageEngine, self._engine).generate(request)
        finally:
            self._turns.leave(self._kind)

    def abort(self, request: Request) -> None:
        if (ticket := self._tickets.get(request)) and not ticket.done():
            ticket.set_result(False)
        else:
            cast(LanguageEngine, self._engine).abort(request)

    async def decide(self, observation: np.ndarray, legal: np.ndarray, noise: float, temperature: float) -> "Decision":
        await self._wait_for_turn(object())
        try:
            return await cast("GameEngine", self._engine).decide(observation, legal, noise, temperature)
        finally:
            self._turns.leave(self._kind)

    async def load(self, weights: "WeightsRef") -> None:
        raise TypeError("An episode cannot load weights.")

    async def _wait_for_turn(self, call: object) -> bool:
        """Return True when the call may start, or False if it was aborted first."""
        ticket = self._turns.enter(self._kind)
        if ticket.done():
            return True
        if not self._tickets:
            self._waiting_since = time.monotonic()
        self._tickets[call] = ticket
        try:
            return await ticket
        except asyncio.CancelledError:
            if not ticket.cancelled() and ticket.result():  # It was admitted just before it was cancelled.
                self._turns.leave(self._kind)
            raise
        finally:
            del self._tickets[call]
            if not self._tickets:
                self._earlier_wait_seconds += time.monotonic() - self._waiting_since


async def within_time_limit(running: Awaitable[T], timeout: float, seconds_waited: Callable[[], float]) -> T:
    """Return an episode's result, or raise TimeoutError after `timeout` seconds, not counting its waits for turns."""
    deadline = time.monotonic() + timeout

    async def expire() -> None:
        while (remaining := deadline + seconds_waited() - time.monotonic()) > 0:
            await asyncio.sleep(max(remaining, _CHECK_SECONDS))
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            timer = asyncio.create_task(expire())
            try:
                return await running
            finally:
                timer.cancel()
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from error
        raise
