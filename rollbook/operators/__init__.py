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

__all__ = [
    "DropDuplicates",
    "DropEqualRewards",
    "DropTruncated",
    "LengthPenalty",
    "MaskResponseTruncated",
    "NormalizeRewards",
    "OverlongPenalty",
    "PriorityFromSpread",
    "RewardRange",
]
