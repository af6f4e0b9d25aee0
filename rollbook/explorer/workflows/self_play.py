"""Self-play on turn-based games: the policy takes every seat in training, and one seat against bots in evaluation."""

import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
from pydantic import Field

from rollbook.experience import Task
from rollbook.explorer.game_session import Table
from rollbook.plugins import Options

SeatId = TypeVar("SeatId")

_SEEDS_PER_TASK = 4096  # Each member of a task's group gets its own seed, and this is the largest group size.


class TurnBasedGame(ABC, Generic[SeatId]):
    """One game in progress, as `SelfPlay` drives it."""

    seats: Sequence[SeatId]
    timed_out = False  # The game's own step limit has ended it.

    @abstractmethod
    def turn(self) -> tuple[SeatId, np.ndarray, np.ndarray] | None:
        """Return the seat that acts next, its observation and its legal-action mask, or None if the game is over."""

    @abstractmethod
    def play(self, action: int) -> Mapping[SeatId, float]:
        """Make a move, and return the resulting step rewards by seat."""

    @abstractmethod
    def outcome(self, seat: SeatId) -> float | Mapping[str, float]:
        """Return a seat's reward for the current state of the game, without its step rewards."""

    @abstractmethod
    def won(self, seat: SeatId) -> bool: ...

    @abstractmethod
    def log(self, seat: SeatId) -> str:
        """Describe a seat's moves. The text is stored as its record's `response`."""

    def bot(self, name: str, rng: random.Random) -> int:
        """Return the named opponent's move. This default implements `random`, which every game has."""
        turn = self.turn()
        assert turn
        _, _, legal = turn
        return int(rng.choice(np.flatnonzero(legal).tolist()))

    def close(self) -> None: ...


class SelfPlay(Options):
    """The base of the self-play workflows. Each member of a group plays another game, seeded from the task's seed."""

    max_env_steps: int = Field(1000, ge=1)  # decisions of all seats together
    eval_opponents: Sequence[str] = ("random",)

    @abstractmethod
    def new_game(self, seed: int) -> TurnBasedGame: ...

    async def __call__(self, task: Task, table: Table) -> None:
        if not isinstance(table, Table):
            raise TypeError("this workflow needs a game policy: set model.policy to {name: game, network: ...}")
        task_seed = zlib.crc32(task.id.encode()) if task.row.get("seed") is None else int(task.row["seed"])
        seed = task_seed * _SEEDS_PER_TASK + table.member
        if not table.evaluating:
            await self._play(table, seed, None, "win_rate")
            return
        for index, opponent in enumerate(self.eval_opponents):
            await self._play(table, seed, opponent, f"win_rate_vs_{opponent}" if index else "win_rate")

    async def _play(self, table: Table, seed: int, opponent: str | None, metric: str) -> None:
        game, rng = self.new_game(seed), random.Random(seed)
        try:
            if opponent:  # The policy's seat rotates with the task and with the member.
                seat = game.seats[(seed // _SEEDS_PER_TASK + seed) % len(game.seats)]
                players = {seat: table.seat(f"{seat} against {opponent}")}
            else:
                players = {seat: table.seat(seat) for seat in game.seats}
            for _ in range(self.max_env_steps):
                if (turn := game.turn()) is None:
                    break
                mover, observation, legal = turn
                player = players.get(mover)
                action = await player.decide(observation, legal) if player else game.bot(opponent or "", rng)
                for seat, reward in game.play(action).items():
                    if seat in players:
                        players[seat].reward_step(reward)
            stop_reason = "max_env_steps" if game.turn() or game.timed_out else "game_over"
            for seat, player in players.items():
                info = {"metrics": {metric: float(game.won(seat))}}
                player.finish(game.outcome(seat), game.log(seat), stop_reason, info)
        finally:
            game.close()
