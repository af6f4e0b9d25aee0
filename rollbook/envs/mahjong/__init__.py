"""Four-player Mahjong: the game, a network for it, two bots, and the self-play workflow."""

from rollbook.envs.mahjong.game import Game
from rollbook.envs.mahjong.workflow import Mahjong

__all__ = ["Game", "Mahjong"]
