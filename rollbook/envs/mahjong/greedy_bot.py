"""A bot that looks one move ahead, and only at its own tiles."""

import random

import numpy as np

from rollbook.envs.mahjong.encoding import CHI, KONG, NAMES, PASS, PONG, TURN, WIN
from rollbook.envs.mahjong.game import Game
from rollbook.envs.mahjong.hand import Meld, scoring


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
