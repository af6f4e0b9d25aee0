"""The states of a hybrid model's recurrent layers. `StateRows` decides which are kept, and `StatePool` holds them.

A state belongs to a slot of the KV cache, and sums up that slot's whole prefix. It cannot be rewound, so a sequence can
resume only at a slot that has one. A state is as large as thousands of tokens' keys and values, so few slots do.
"""

from collections.abc import Collection

import torch

from rollbook.policy.tree_recurrence import State

ROWS_PER_SEQUENCE = 2  # One is for a running sequence, and one for a finished turn or a prefix that requests share.


class StateRows:
    def __init__(self) -> None:
        self.row_of: dict[int, int] = {}  # from a slot to its row, least recently used first
        self.size = 0
        self._free: list[int] = []

    def grow(self, size: int) -> None:
        self._free[:0] = range(size - 1, self.size - 1, -1)
        self.size = max(self.size, size)

    def use(self, slot: int) -> int:
        """Return the row of a slot that has a state, and mark it as recently used."""
        row = self.row_of[slot] = self.row_of.pop(slot)
        return row

    def assign(self, slot: int, protected: Collection[int]) -> int:
        """Return the row for a slot's state. If none is free, evict the least recently used one that is unprotected."""
        if slot not in self.row_of:
            if not self._free:
                self.discard(next(other for other in self.row_of if other not in protected))
            self.row_of[slot] = self._free.pop()
        return self.use(slot)

    def discard(self, slot: int) -> None:
        if slot in self.row_of:
            self._free.append(self.row_of.pop(slot))


class StatePool:
    """Each recurrent layer's states, with one row for each. A layer's tensors are made and grown when it writes."""

    def __init__(self) -> None:
        self.layers: dict[int, State] = {}
        self.size = 0

    def read(self, layer: int, rows: torch.Tensor) -> State:
        return State(*(pool.index_select(0, rows) for pool in self.layers[layer]))

    def write(self, layer: int, rows: torch.Tensor, state: State) -> None:
        old = self.layers.get(layer)
        if old is None or len(old.memory) < self.size:
            self.layers[layer] = State(*(tensor.new_empty(self.size, *tensor.shape[1:]) for tensor in state))
            for pool, old_pool in zip(self.layers[layer], old or (), strict=False):
                pool[: len(old_pool)] = old_pool
        for pool, tensor in zip(self.layers[layer], state, strict=True):
            pool.index_copy_(0, rows, tensor)
