"""Four-player Mahjong: the rules, a policy network, a greedy bot, and the self-play workflow."""

from rollbook.envs.mahjong.game import Game

__all__ = ["Game"]
