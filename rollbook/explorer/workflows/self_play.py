"""The loop for turn-based games: the policy takes every seat in training, and one seat against bots in evaluation."""

import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from rollbook.experience import Task
from rollbook.explorer.game_session import Table
from rollbook.plugins import Options

_SEEDS_PER_TASK = 4096  # one for each member of its group


class TurnBasedGame(ABC):
    """One game, from its start."""

    seats: Sequence[Any]
    timed_out = False  # by a step limit of the game's own

    @abstractmethod
    def turn(self) -> tuple[Any, np.ndarray, np.ndarray] | None:
        """The seat that is to act, what it sees and its legal actions. None: the game is over."""

    @abstractmethod
    def play(self, action: int) -> Mapping[Any, float]:
        """Make a move, and return the step rewards that it brings, by seat."""

    @abstractmethod
    def outcome(self, seat: Any) -> float | Mapping[str, float]:
        """A seat's reward beside its step rewards, as the game stands."""

    @abstractmethod
    def won(self, seat: Any) -> bool: ...

    @abstractmethod
    def log(self, seat: Any) -> str: ...

    def bot(self, name: str, rng: random.Random) -> int:
        """An opponent's move. The one that every game has is `random`."""
        turn = self.turn()
        assert turn
        return int(rng.choice(np.flatnonzero(turn[2]).tolist()))

    def close(self) -> None:  # noqa: B027
        """Free what the game holds."""


class SelfPlay(Options):
    """Each member of a group is another deal, which follows from the task's seed."""

    max_env_steps: int = Field(1000, ge=1)  # decisions of all seats together
    eval_opponents: Sequence[str] = ("random",)

    @abstractmethod
    def begin(self, seed: int) -> TurnBasedGame: ...

    async def __call__(self, task: Task, table: Table) -> None:
        if not isinstance(table, Table):
            raise TypeError("this workflow needs a game policy: set model.policy to {name: game, network: ...}")
        seed = zlib.crc32(task.id.encode()) if task.row.get("seed") is None else int(task.row["seed"])
        seed = seed * _SEEDS_PER_TASK + table.member
        if not table.evaluating:
            await self._play(table, seed, None, "win_rate")
            return
        for number, opponent in enumerate(self.eval_opponents):
            await self._play(table, seed, opponent, f"win_rate_vs_{opponent}" if number else "win_rate")

    async def _play(self, table: Table, seed: int, opponent: str | None, metric: str) -> None:
        match, rng = self.begin(seed), random.Random(seed)
        try:
            rotation = seed // _SEEDS_PER_TASK + seed  # it moves on with the task, and with the member
            own = [match.seats[rotation % len(match.seats)]] if opponent else match.seats
            seats = {seat: table.seat(f"{seat} against {opponent}" if opponent else seat) for seat in own}
            for _ in range(self.max_env_steps):
                if (turn := match.turn()) is None:
                    break
                mover = seats.get(turn[0])
                action = await mover.decide(turn[1], turn[2]) if mover else match.bot(opponent or "", rng)
                for seat, reward in match.play(action).items():
                    if seat in seats:
                        seats[seat].reward_step(reward)
            stop_reason = "max_env_steps" if match.turn() or match.timed_out else "game_over"
            for seat, player in seats.items():
                info = {"metrics": {metric: float(match.won(seat))}}
                player.finish(match.outcome(seat), match.log(seat), stop_reason, info)
        finally:
            match.close()
