"""Split a batch's sequences into passes of about so many computed tokens."""

import functools
from collections.abc import Sequence

import numpy as np

from rollbook.experience import Experience
from rollbook.token_arrays import shared_prefix


def tree_order(contexts: Sequence[np.ndarray]) -> list[int]:
    """Any order of the bytes puts sequences with a common prefix side by side.

    They are compared in pairs, because sort keys would hold a copy of every turn's context at once.
    """

    def compare(left: int, right: int) -> int:
        first, second = contexts[left].tobytes(), contexts[right].tobytes()
        return (first > second) - (first < second)

    return sorted(range(len(contexts)), key=functools.cmp_to_key(compare))


def on_tree(contexts: Sequence[np.ndarray], budget: int) -> list[list[int]]:
    """A sequence goes with the one that extends it, at no cost. So a long episode is one pass, not one a turn."""
    order = tree_order(contexts)
    batches: list[list[int]] = []
    riders: list[int] = []
    cost = 0
    for position, following in zip(order, [*order[1:], None], strict=True):
        context = contexts[position]
        riders.append(position)
        if following is not None and shared_prefix(context, contexts[following]) == len(context):
            continue
        cost += len(context) - (shared_prefix(contexts[batches[-1][-1]], context) if batches else 0)
        if not batches or cost > budget:
            batches.append([])
            cost = len(context)
        batches[-1] += riders
        riders = []
    return batches


def padded(records: Sequence[Experience], contexts: Sequence[np.ndarray], budget: int) -> list[list[int]]:
    """Sequences of like length go together. One with images or video goes alone."""
    texts = sorted((p for p, record in enumerate(records) if not record.inputs), key=lambda p: len(contexts[p]))
    batches: list[list[int]] = []
    for position in texts:
        if not batches or len(contexts[position]) * (len(batches[-1]) + 1) > budget:
            batches.append([])
        batches[-1].append(position)
    return batches + [[position] for position, record in enumerate(records) if record.inputs]
