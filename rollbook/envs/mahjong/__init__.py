"""Four-player Mahjong: the game, a network for it, two bots, and the self-play workflow."""

from rollbook.envs.mahjong.game import Game

__all__ = ["Game"]
