"""The `state` that an operator receives. Its writes stay in memory until `buffer.operator_state` commits them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rollbook.buffer import operator_state
from rollbook.buffer.operator_state import ALL, Lookup, Write
from rollbook.buffer.storages.base import Storage
from rollbook.experience import as_json

MAX_KEY_LENGTH = 200  # A longer key is stored as its hash, because PostgreSQL limits the size of an index entry.

Key = str | int


class State:
    """An operator's memory across groups, processes and restarts. It maps keys to JSON values, like a dictionary.

    It also keeps every value that a key has had, so a key can serve as a list that only grows. A value that is read is
    a copy, and changing it stores nothing.
    """

    def __init__(
        self, shared: "SharedState", group_id: str, replaces: Sequence[str], earlier: Sequence["State"] = ()
    ) -> None:
        """`earlier` has the states of the groups that come before this one in the same call of a batch operator."""
        self._shared, self._group_id, self._replaces, self._earlier = shared, group_id, replaces, earlier
        self._reads: dict[Lookup, list[str]] = {}
        self._writes: dict[str, list[str]] = {}

    def __setitem__(self, key: Key, value: object) -> None:
        text = json.dumps(as_json("state", {str(key): value})[str(key)])
        self._writes.setdefault(_encode(key), []).append(text)

    def __getitem__(self, key: Key) -> Any:
        if not (values := self.history(key, last=1)):
            raise KeyError(key)
        return values[0]

    def __contains__(self, key: Key) -> bool:
        return bool(self.history(key, last=1))

    __iter__ = None  # Keys cannot be listed. Python would otherwise iterate by trying the keys 0, 1, 2 and so on.

    def get(self, key: Key, default: object = None) -> Any:
        """Return the value that was last assigned to a key, or `default` if there is none."""
        values = self.history(key, last=1)
        return values[0] if values else default

    def history(self, key: Key, last: int = ALL) -> list[Any]:
        """Return the `last` values that were assigned to a key, oldest first."""
        return self.histories([key], last)[0]

    def histories(self, keys: Iterable[Key], last: int = ALL) -> list[list[Any]]:
        """Return the `history` of several keys, with one request to the buffer."""
        if not isinstance(last, int) or last < 1:
            raise ValueError(f"last must be a positive whole number, not {last!r:.80}")
        lookups = [Lookup(self._shared.operator, _encode(key), min(last, ALL)) for key in keys]
        unread = [lookup for lookup in dict.fromkeys(lookups) if lookup not in self._reads]
        for lookup, values in zip(unread, self._shared.look_up(unread, self._replaces), strict=True):
            from_earlier = [value for state in self._earlier for value in state._writes.get(lookup.key, ())]
            self._reads[lookup] = (values + from_earlier)[-last:]
        histories = (self._reads[lookup] + self._writes.get(lookup.key, []) for lookup in lookups)
        return [[json.loads(value) for value in history[-last:]] for history in histories]


class SharedState:
    """One operator's state while several groups are filtered together: what is stored, and then their writes."""

    def __init__(self, operator: str, storage: Storage | None) -> None:
        self.operator, self._storage = operator, storage
        self._replaced: list[str] = []  # the groups whose stored writes no longer count
        self._uncommitted: dict[str, list[tuple[str, str]]] = defaultdict(list)  # group ids and values, by key

    def look_up(self, lookups: Sequence[Lookup], hidden: Sequence[str]) -> list[list[str]]:
        stored: list[list[str]] = [[] for _ in lookups]
        if self._storage and lookups:
            stored = self._storage.read(operator_state.look_up, lookups, [*self._replaced, *hidden])
        for lookup, values in zip(lookups, stored, strict=True):
            values += [value for group_id, value in self._uncommitted.get(lookup.key, ()) if group_id not in hidden]
            del values[: -lookup.last]
        return stored

    def is_current(self, state: State) -> bool:
        """Return whether everything that a call has read would still read the same."""
        return self.look_up(list(state._reads), state._replaces) == list(state._reads.values())

    def accept(self, state: State) -> tuple[dict[Lookup, list[str]], list[Write]]:
        """Make a call's writes visible to later groups. Return its reads and writes, which the caller must commit."""
        if not set(self._replaced).isdisjoint(state._replaces):
            for entries in self._uncommitted.values():
                entries[:] = [entry for entry in entries if entry[0] not in state._replaces]
        self._replaced += state._replaces
        writes = [Write(self.operator, key, value) for key, values in state._writes.items() for value in values]
        for write in writes:
            self._uncommitted[write.key].append((state._group_id, write.value))
        return state._reads, writes


def _encode(key: Key) -> str:
    if not isinstance(key, Key):
        raise TypeError(f"a key of the state must be text or a whole number, not {key!r:.80}")
    text = json.dumps(key)
    return text if len(text) <= MAX_KEY_LENGTH else hashlib.sha256(text.encode()).hexdigest()
