"""A bot that looks one move ahead, and only at its own tiles."""

import random

import numpy as np

from rollbook.envs.mahjong.encoding import CHI, KONG, NAMES, PASS, PONG, TURN, WIN
from rollbook.envs.mahjong.game import Game
from rollbook.envs.mahjong.hand import scoring

Melds = tuple[tuple[str, str, int], ...]


def greedy(game: Game, rng: random.Random) -> int:
    """Win if it can. Discard what leaves it closest to a win, and claim only to get closer. It makes no kongs."""
    hand, legal = game.hands[game.seat], np.flatnonzero(game.legal()).tolist()
    if WIN in legal:
        return WIN
    melds = tuple(hand.melds)
    if game.phase == TURN:
        distances = {tile: _after(melds, hand.names, [NAMES[tile]]) for tile in legal if tile < KONG}
    else:
        distances = {action: _after_claim(game, melds, action) for action in legal if CHI <= action <= PONG}
        distances = {action: each for action, each in distances.items() if each < hand.distance} or {PASS: 0}
    closest = min(distances.values())
    return int(rng.choice([action for action, distance in distances.items() if distance == closest]))


def _after_claim(game: Game, melds: Melds, action: int) -> int:
    tile, names = game.pending, game.hands[game.seat].names
    used = [NAMES[tile]] * 3 if action == PONG else list(NAMES[tile - (action - CHI) :][:3])
    melds += (("PENG" if action == PONG else "CHI", used[1], 1),)
    left = _without([*names, NAMES[tile]], used)
    return min(_after(melds, left, [name]) for name in set(left))


def _after(melds: Melds, names: list[str], gone: list[str]) -> int:
    return int(scoring.MahjongShanten(melds, tuple(_without(names, gone))))


def _without(names: list[str], gone: list[str]) -> list[str]:
    left = names.copy()
    for name in gone:
        left.remove(name)
    return left
