"""Mahjong as a match for self-play, and its rewards."""

import random
from typing import Any, Literal

from pydantic import Field

from rollbook.envs.mahjong.game import Game
from rollbook.envs.mahjong.greedy_bot import greedy
from rollbook.explorer.workflows.self_play import SelfPlay, TurnBasedGame


class Mahjong(SelfPlay):
    min_fan: int = Field(0, ge=0)
    fan_reward: float = 1.0  # a fan: the winner gets it, and each other seat loses a third
    closest_bonus: float = 1.0  # for the seats closest to a win, when nobody has won
    pong_bonus: float = 0.1
    closer_reward: float = 1.0  # for each step closer to a win; a step away costs as much
    eval_opponents: list[Literal["random", "greedy"]] = Field(["random"], min_length=1)

    def begin(self, seed: int) -> TurnBasedGame:
        return _Deal(self, Game(seed, self.min_fan))


class _Deal(TurnBasedGame):
    seats = (0, 1, 2, 3)

    def __init__(self, settings: Mahjong, game: Game) -> None:
        self._settings, self._game = settings, game
        self._distances = [hand.distance for hand in game.hands]  # as last rewarded

    def turn(self) -> tuple[Any, Any, Any] | None:
        game = self._game
        return None if game.over else (game.seat, game.observe(), game.legal())

    def play(self, action: int) -> dict[Any, float]:
        game, rewards = self._game, {}
        game.play(action)
        for seat, hand in enumerate(game.hands):  # a claim takes effect only when the last seat has answered
            if steps := self._distances[seat] - hand.distance:
                rewards[seat], self._distances[seat] = steps * self._settings.closer_reward, hand.distance
        return rewards

    def bot(self, name: str, rng: random.Random) -> int:
        return greedy(self._game, rng) if name == "greedy" else super().bot(name, rng)

    def outcome(self, seat: int) -> dict[str, float]:
        game, settings = self._game, self._settings
        closest = game.winner is None and self._distances[seat] == min(self._distances)
        pongs = game.pongs[seat]
        fan = game.fan if seat == game.winner else -game.fan / 3
        return {
            "fan": settings.fan_reward * fan,
            "closest": settings.closest_bonus * closest,
            "pong": settings.pong_bonus * pongs,
        }

    def won(self, seat: int) -> bool:
        return seat == self._game.winner

    def log(self, seat: int) -> str:
        game = self._game
        ending = "the wall is exhausted" if game.winner is None else f"seat {game.winner} wins with {game.fan} fan"
        return "; ".join([*game.moves[seat], ending if game.over else "stopped"])
