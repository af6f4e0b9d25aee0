"""The `mahjong` self-play workflow, its rewards, and a bot that looks one move ahead and only at its own tiles."""

import random
from typing import Literal

import numpy as np
from pydantic import Field

from rollbook.envs.mahjong.encoding import CHI, KONG, NAMES, PASS, PONG, TURN, WIN
from rollbook.envs.mahjong.game import Game
from rollbook.envs.mahjong.hand import Meld, scoring
from rollbook.explorer.workflows.self_play import SelfPlay, TurnBasedGame


class Mahjong(SelfPlay):
    min_fan: int = Field(0, ge=0)
    fan_reward: float = 1.0  # For each fan, the winner gets this, and each other seat loses a third of it.
    closest_bonus: float = 1.0  # The seats closest to a win get this when nobody has won.
    pong_bonus: float = 0.1
    closer_reward: float = 1.0  # Each step closer to a win earns this, and each step away costs as much.
    eval_opponents: list[Literal["random", "greedy"]] = Field(["random"], min_length=1)

    def new_game(self, seed: int) -> TurnBasedGame:
        return _Deal(self, Game(seed, self.min_fan))


class _Deal(TurnBasedGame[int]):
    seats = (0, 1, 2, 3)

    def __init__(self, settings: Mahjong, game: Game) -> None:
        self._settings, self._game = settings, game
        self._distances = [hand.distance for hand in game.hands]  # each seat's distance when it was last rewarded

    def turn(self) -> tuple[int, np.ndarray, np.ndarray] | None:
        game = self._game
        return None if game.over else (game.seat, game.observe(), game.legal())

    def play(self, action: int) -> dict[int, float]:
        game, rewards = self._game, {}
        game.play(action)
        for seat, hand in enumerate(game.hands):  # A claim takes effect only when the last seat has answered.
            if steps := self._distances[seat] - hand.distance:
                rewards[seat] = steps * self._settings.closer_reward
                self._distances[seat] = hand.distance
        return rewards

    def bot(self, name: str, rng: random.Random) -> int:
        return greedy(self._game, rng) if name == "greedy" else super().bot(name, rng)

    def outcome(self, seat: int) -> dict[str, float]:
        game, settings = self._game, self._settings
        closest = game.winner is None and self._distances[seat] == min(self._distances)
        fan = game.fan if seat == game.winner else -game.fan / 3
        return {
            "fan": settings.fan_reward * fan,
            "closest": settings.closest_bonus * closest,
            "pong": settings.pong_bonus * game.pongs[seat],
        }

    def won(self, seat: int) -> bool:
        return seat == self._game.winner

    def log(self, seat: int) -> str:
        game = self._game
        ending = "the wall is exhausted" if game.winner is None else f"seat {game.winner} wins with {game.fan} fan"
        return "; ".join([*game.moves[seat], ending if game.over else "stopped"])


def greedy(game: Game, rng: random.Random) -> int:
    """Return a win if there is one, or else the discard or claim that gets closest to a win. It makes no kongs."""
    hand, legal = game.hands[game.seat], np.flatnonzero(game.legal()).tolist()
    if WIN in legal:
        return WIN
    melds = tuple(hand.melds)
    if game.phase == TURN:
        distances = {tile: _distance_after_discard(melds, hand.names, NAMES[tile]) for tile in legal if tile < KONG}
    else:
        claims = {action: _distance_after_claim(game, melds, action) for action in legal if CHI <= action <= PONG}
        distances = {action: distance for action, distance in claims.items() if distance < hand.distance} or {PASS: 0}
    closest = min(distances.values())
    return int(rng.choice([action for action, distance in distances.items() if distance == closest]))


def _distance_after_claim(game: Game, melds: tuple[Meld, ...], action: int) -> int:
    tile, names = game.pending, game.hands[game.seat].names
    used = [NAMES[tile]] * 3 if action == PONG else list(NAMES[tile - (action - CHI) :][:3])
    melds += (("PENG" if action == PONG else "CHI", used[1], 1),)
    remaining = _without([*names, NAMES[tile]], used)
    return min(_distance_after_discard(melds, remaining, name) for name in set(remaining))


def _distance_after_discard(melds: tuple[Meld, ...], names: list[str], discard: str) -> int:
    return int(scoring.MahjongShanten(melds, tuple(_without(names, [discard]))))


def _without(names: list[str], removed: list[str]) -> list[str]:
    remaining = names.copy()
    for name in removed:
        remaining.remove(name)
    return remaining
