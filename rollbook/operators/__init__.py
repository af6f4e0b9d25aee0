"""Operators take one group's records and return those to keep. `pipeline` runs them; `library` has the built-ins."""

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
