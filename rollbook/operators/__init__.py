"""Operators filter or modify a group before training. `builtin` has the built-in ones, and `pipeline` runs them."""

from rollbook.operators.builtin import (
    DropDuplicates,
    DropEqualRewards,
    DropTruncated,
    LengthPenalty,
    MaskResponseTruncated,
    NormalizeRewards,
    OverlongPenalty,
    PriorityFromSpread,
    RewardRange,
)
from rollbook.operators.near_duplicates import DropNearDuplicates
from rollbook.operators.state import State

__all__ = [
    "DropDuplicates",
    "DropEqualRewards",
    "DropNearDuplicates",
    "DropTruncated",
    "LengthPenalty",
    "MaskResponseTruncated",
    "NormalizeRewards",
    "OverlongPenalty",
    "PriorityFromSpread",
    "RewardRange",
    "State",
]
