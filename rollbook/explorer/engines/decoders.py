"""Two ways to get the next token's logits for a set of growing sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rollbook.policy import tree
from rollbook.policy.language import LanguagePolicy
from rollbook.policy.sight import Places

ROOT = -1


@dataclass(eq=False)
class Cursor:
    """A sequence, and what a decoder has computed of it."""

    tokens: list[int]  # on the tree, the prompt's are its keys
    places: Places
    path: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    cache: dict[str, Any] = field(default_factory=dict)
    rope_deltas: Any = None

    def forget(self) -> None:
        self.path, self.cache = self.path[:0], {}


class TreeDecoder:
    """Keys and values live in slots, one for each distinct prefix.

    Sequences that agree so far share their slots and their computation. A finished sequence's slots stay until the
    room is needed, so the next turn of its episode starts where it ended.
    """

    def __init__(self, policy: LanguagePolicy, cache_tokens: int) -> None:
        self._policy, self._model, self._limit = policy, policy.module, cache_tokens
        self.clear()

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token): slot
        self._free: list[int] = []
        self._size = 0
        self._layers: dict[int, list[torch.Tensor]] = {}

    def step(self, cursors: Sequence[Cursor]) -> tuple[torch.Tensor, list[int]]:
        """Logits for the distinct sequences, and the row of them that belongs to each cursor."""
        if self._size >= self._limit and len(self._free) < sum(len(c.tokens) - len(c.path) for c in cursors):
            self._evict(cursors)
        branches: list[tree.Branch] = []
        places: list[Places] = []
        rows: dict[int, int] = {}  # of the slots computed in this step
        for cursor in cursors:
            count = self._extend(cursor)
            if not count and cursor.path[-1] not in rows:
                count = 1  # its keys are cached, but its logits are not
            if count:
                branches.append(tree.Branch(cursor.path, np.array(cursor.tokens[-count:])))
                places.append(cursor.places)
                rows.update(zip(cursor.path[-count:].tolist(), range(len(rows), len(rows) + count), strict=True))
        written = torch.tensor(list(rows), device=self._model.device)
        hidden = self._policy.hidden_states(branches, places, lambda layer, *new: self._keep(layer, written, *new))
        distinct, row = np.unique([rows[cursor.path[-1]] for cursor in cursors], return_inverse=True)
        return self._model.get_output_embeddings()(hidden[distinct]), row.tolist()

    def _extend(self, cursor: Cursor) -> int:
        """Give slots to a cursor's new tokens, and return how many of the slots are new."""
        slot, slots, count = int(cursor.path[-1]) if len(cursor.path) else ROOT, [], 0
        for token in cursor.tokens[len(cursor.path) :]:
            if (slot, token) not in self._children:
                self._children[slot, token] = self._allocate()
                count += 1
            slots.append(slot := self._children[slot, token])
        cursor.path = np.concatenate((cursor.path, np.array(slots, np.int64)))
        return count

    def _allocate(self) -> int:
        if not self._free:
            doubled = max(2 * self._size, 1024)
            size = min(doubled, self._limit) if self._size < self._limit else self._size + self._size // 4 + 1
            self._free, self._size = list(reversed(range(self._size, size))), size
        return self._free.pop()

    def _evict(self, cursors: Sequence[Cursor]) -> None:
        """Free every slot that no running sequence uses or is about to use."""
        live = {slot for cursor in cursors for slot in cursor.path.tolist()}
        for cursor in cursors:
            slot: int | None = int(cursor.path[-1]) if len(cursor.path) else ROOT
            for token in cursor.tokens[len(cursor.path) :]:
                if slot is None or (slot := self._children.get((slot, token))) is None:
                    break
                live.add(slot)
        self._children = {key: slot for key, slot in self._children.items() if slot in live}
        self._free = [slot for slot in reversed(range(self._size)) if slot not in live]

    def _keep(self, layer: int, slots: torch.Tensor, *new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A slot's heads lie side by side, so that gathering a path copies whole rows."""
        by_slot = [states.transpose(0, 1) for states in new]
        pools = self._layers.setdefault(layer, [states[:0] for states in by_slot])
        for index, states in enumerate(by_slot):
            if len(pools[index]) < self._size:
                old, pools[index] = pools[index], states.new_empty(self._size, *states.shape[1:])
                pools[index][: len(old)] = old
            pools[index].index_copy_(0, slots, states)
        return pools[0].transpose(0, 1), pools[1].transpose(0, 1)


def plain_logits(policy: LanguagePolicy, cursor: Cursor) -> torch.Tensor:
    """One sequence through the model's own forward pass and its own cache: [vocabulary]."""
    model = policy.module
    tokens, places = (cursor.tokens[-1:], ()) if cursor.cache else (cursor.tokens, cursor.places)
    arguments = policy.arguments(np.array(tokens), places) | cursor.cache
    if model._supports_logits_to_keep():
        arguments["logits_to_keep"] = 1
    # Models with several rows of position ids keep the last sequence's shift on themselves, not in its cache.
    model.base_model.rope_deltas = cursor.rope_deltas if cursor.cache else None
    output = model(**arguments, use_cache=True)
    cursor.rope_deltas = model.base_model.rope_deltas
    # The name depends on the architecture and on the release of transformers.
    cursor.cache = {
        name: value for name, value in output.items() if name in ("cache", "past_key_values", "cache_params")
    }
    logits: torch.Tensor = output.logits[0, -1]
    return logits
