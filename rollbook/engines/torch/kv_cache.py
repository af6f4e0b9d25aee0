"""The KV cache. Each distinct prefix has one slot, which holds the keys and values of the prefix's last token.

`PrefixCache` decides which slot belongs to which prefix, and `KVPool` holds the tensors. Sequences that agree so far
share their slots. A finished sequence's slots stay until they are needed, so that a later prompt that extends it can
reuse them.
"""

from collections.abc import Sequence

import numpy as np
import torch

from rollbook.engines.torch.state_cache import StateRows

ROOT = -1  # The parent of a sequence's first token.
SMALLEST_SIZE = 1024


class PrefixCache:
    """A trie of slots with reference counts. It starts small, and grows to `capacity` before it evicts anything."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._children: dict[tuple[int, int], int] = {}  # The slot that follows a parent's slot and a token.
        self._edges: dict[int, tuple[int, int]] = {}  # The reverse.
        self._free: list[int] = []
        self._references = np.zeros(0, np.int32)
        self._released_at = np.zeros(0, np.int64)
        self._releases = 0
        self.is_computed = np.zeros(0, np.bool_)  # Whether the model has filled each slot yet.
        self.in_use = 0  # Slots that a running sequence holds.
        self.states = StateRows()  # The few slots that also have a recurrent state, in a hybrid model.

    @property
    def size(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.capacity - self.in_use

    def slots_needed(self, parent: int, tokens: Sequence[int]) -> int:
        """Return by how much `acquire` would raise `in_use`."""
        return len(tokens) - int(np.count_nonzero(self._references[self._match(parent, tokens)]))

    def acquire(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """Return the slots of the tokens that follow `parent`: cached ones as far as they go, and then new ones."""
        cached = self._match(parent, tokens)
        self._hold(cached)
        new = self.reserve(len(tokens) - len(cached))
        self._link(cached[-1] if cached else parent, tokens[len(cached) :], new)
        return cached + new

    def reserve(self, count: int) -> list[int]:
        """Return slots for tokens that are not sampled yet. The cache grows past its capacity if it has to."""
        if not count:
            return []
        if len(self._free) < count and self.size < self.capacity:
            self._grow(min(self.capacity, max(2 * self.size, self.size + count, SMALLEST_SIZE)))
        if len(self._free) < count:
            self._evict(max(count - len(self._free), self.size // 8))
        if len(self._free) < count:
            self._grow(self.size + max(count - len(self._free), self.size // 4))
        slots = self._free[: -count - 1 : -1]
        del self._free[-count:]
        self.is_computed[slots] = False
        self._hold(slots)
        return slots

    def adopt(self, parent: int, tokens: Sequence[int], reserved: Sequence[int]) -> list[int]:
        """Enter reserved slots into the trie, now that the model has filled them with `tokens`.

        Where another sequence has computed the same prefix, its slot is returned in place of the reserved one.
        Otherwise this sequence's later tokens would hang below a slot that no lookup reaches.
        """
        cached = self._match(parent, tokens)
        self._hold(cached)
        self.give_back(reserved[: len(cached)])
        new = list(reserved[len(cached) :])
        self._link(cached[-1] if cached else parent, tokens[len(cached) :], new)
        self.is_computed[new] = True
        return cached + new

    def give_back(self, reserved: Sequence[int]) -> None:
        """Free reserved slots that were never adopted."""
        self._references[list(reserved)] = 0
        self.in_use -= len(reserved)
        self._free += reserved

    def release(self, path: np.ndarray) -> None:
        """Let go of a sequence's slots. Those that the model has filled stay cached until they are evicted."""
        self._references[path] -= 1
        idle = path[self._references[path] == 0]
        self.in_use -= len(idle)
        self._remove(idle[~self.is_computed[idle]])
        self._releases += 1
        self._released_at[path] = self._releases

    def _match(self, slot: int, tokens: Sequence[int]) -> list[int]:
        slots = []
        for token in tokens:
            if (child := self._children.get((slot, token))) is None:
                break
            slots.append(slot := child)
        return slots

    def _link(self, parent: int, tokens: Sequence[int], slots: list[int]) -> None:
        for token, slot in zip(tokens, slots, strict=True):
            self._edges[slot] = edge = parent, token
            self._children[edge] = slot
            parent = slot

    def _hold(self, slots: list[int]) -> None:
        if slots:
            self.in_use += int(np.count_nonzero(self._references[slots] == 0))
            self._references[slots] += 1

    def _grow(self, size: int) -> None:
        self._free[:0] = range(size - 1, self.size - 1, -1)
        added = 0, size - self.size
        self.is_computed = np.pad(self.is_computed, added)
        self._released_at = np.pad(self._released_at, added)
        self._references = np.pad(self._references, added)

    def _evict(self, count: int) -> None:
        """Free about `count` slots, least recently used first.

        A path is released as a whole, so a slot is never older than its children, and they always go with it.
        """
        is_idle = self._references == 0
        is_idle[self._free] = False
        if not len(idle := np.flatnonzero(is_idle)):
            return
        ages = self._released_at[idle]
        newest_evicted = np.sort(ages)[min(count, len(idle)) - 1]
        self._remove(idle[ages <= newest_evicted])

    def _remove(self, slots: np.ndarray) -> None:
        for slot in reversed(slots.tolist()):
            del self._children[self._edges.pop(slot)]
            self._free.append(slot)
            self.states.discard(slot)


class KVPool:
    """Each layer's keys and values, as [slots, kv heads, head dim]. A layer's tensors are made at its first write."""

    def __init__(self) -> None:
        self.layers: dict[int, list[torch.Tensor]] = {}
        self._size = 0

    def grow(self, size: int) -> None:
        if size <= self._size:
            return
        for pools in self.layers.values():
            for index, old in enumerate(pools):
                if len(old) < size:
                    pools[index] = old.new_empty(size, *old.shape[1:])
                    pools[index][: len(old)] = old
        self._size = size
        torch.cuda.empty_cache()  # The smaller tensors can never be reused, and the trainer may want their memory.

    def free(self) -> None:
        self.layers = {}
        torch.cuda.empty_cache()

    def limit(self, capacity: int) -> None:
        """Cap the size at which a freed pool is reallocated. It otherwise comes back at its last size."""
        self._size = min(self._size, capacity)

    def write(
        self, slots: torch.Tensor, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store a pass's keys and values, and return the layer's whole pool. All are [kv heads, slots, head dim]."""
        by_slot = keys.transpose(0, 1), values.transpose(0, 1)
        if layer not in self.layers:
            self.layers[layer] = [states.new_empty(self._size, *states.shape[1:]) for states in by_slot]
        key_pool, value_pool = self.layers[layer]
        key_pool.index_copy_(0, slots, by_slot[0])
        value_pool.index_copy_(0, slots, by_slot[1])
        return key_pool.transpose(0, 1), value_pool.transpose(0, 1)
