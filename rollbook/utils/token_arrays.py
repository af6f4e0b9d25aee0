"""Per-token arrays that do not repeat a long context.

Every turn of an episode is a record that holds its whole context, so plain arrays would grow with the square of the
number of turns. Here, a record's tokens refer to those of the turn before it, and its mask, logprobs, versions and step
rewards leave out their leading zeros. `Experience` expands an array when it is read, so nothing else sees this form.
"""

import bisect
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

MIN_PREFIX = 512  # A shorter prefix is copied, which is faster than referring to it.

Piece = tuple[int, np.ndarray]  # A start position, and the values from there up to the start of the next piece.


class CompactArray:
    """An immutable array that consists of the first `count` pieces of a list, and is zero before the first piece.

    The turns of an episode share one list, to which each appends its piece. Unlike a chain of parents, a flat list can
    be pickled for another rank or for the queue storage however many turns there are.
    """

    def __init__(self, pieces: list[Piece], count: int) -> None:
        self.pieces, self.count = pieces, count

    def __len__(self) -> int:
        start, values = self.pieces[self.count - 1]
        return start + len(values)


TokenArray = np.ndarray | CompactArray

_latest_tokens: weakref.WeakValueDictionary[str | None, CompactArray] = weakref.WeakValueDictionary()


def frozen(array: np.ndarray) -> np.ndarray:
    """Make the array read-only, and return it."""
    array.setflags(write=False)
    return array


def shared_prefix(left: np.ndarray, right: np.ndarray) -> int:
    """Return how many leading tokens two sequences have in common."""
    length = min(len(left), len(right))
    first = (left[:length] == right[:length]).tobytes().find(0)
    return length if first < 0 else first


def expand(array: TokenArray) -> np.ndarray:
    """Return the values as a plain array."""
    if not isinstance(array, CompactArray):
        return array
    start, values = array.pieces[0]
    if array.count == 1 and start == 0:  # A first turn's tokens are held whole, so they need no copy.
        return frozen(values)
    return _expand(array)


@functools.lru_cache(maxsize=8)  # A loop that reads `record.logprobs[t]` for every t expands the array only once.
def _expand(array: CompactArray) -> np.ndarray:
    end = len(array)
    expanded = np.zeros(end, array.pieces[0][1].dtype)
    for start, values in reversed(array.pieces[: array.count]):
        expanded[start:end] = values[: end - start]
        end = start
    return frozen(expanded)


def after_zeros(zeros: int, values: np.ndarray) -> TokenArray:
    """Return the array of `zeros` zeros followed by `values`."""
    return CompactArray([(zeros, values)], 1) if zeros else values


def leading_zeros(array: TokenArray) -> int:
    """Return how many leading zeros the array leaves out."""
    return array.pieces[0][0] if isinstance(array, CompactArray) else 0


def without_leading_zeros(array: np.ndarray) -> TokenArray:
    if len(array) < MIN_PREFIX or array[:MIN_PREFIX].any():
        return array
    first = int((array != 0).argmax()) or len(array)
    return after_zeros(first, array[first:].copy())


def after_prefix(earlier: TokenArray, length: int, values: np.ndarray) -> TokenArray:
    """Return the array of the first `length` entries of `earlier` followed by `values`."""
    if length < MIN_PREFIX:
        return frozen(np.concatenate((expand(earlier)[:length], values)))
    pieces, count = (earlier.pieces, earlier.count) if isinstance(earlier, CompactArray) else ([(0, earlier)], 1)
    count = bisect.bisect_left(pieces, length, hi=count, key=operator.itemgetter(0))
    piece = (length, values)
    if len(pieces) == count:
        pieces.append(piece)
    if pieces[count] is not piece:  # Another array, perhaps in another thread, already continues this list.
        pieces = [*pieces[:count], piece]
    return CompactArray(pieces, count + 1)


def sharing_with(earlier: TokenArray | None, array: np.ndarray) -> TokenArray:
    """Return `array` in a form that refers to `earlier` for the prefix that the two have in common."""
    if earlier is None or len(array) < MIN_PREFIX or (length := shared_prefix(expand(earlier), array)) < MIN_PREFIX:
        return array
    return after_prefix(earlier, length, array[length:].copy())


def intern_tokens(tokens: np.ndarray, episode_id: str | None) -> TokenArray:
    """Share a prefix with the latest tokens of this episode that are still in memory.

    The id only says where to look. The tokens are compared, so a reused id cannot give a wrong result.
    """
    if len(tokens) < MIN_PREFIX:
        return tokens
    shared = sharing_with(_latest_tokens.get(episode_id), tokens)
    compact = shared if isinstance(shared, CompactArray) else CompactArray([(0, tokens)], 1)
    _latest_tokens[episode_id] = compact
    return compact


class SharedSequences(Sequence[np.ndarray]):
    """A list of token sequences, each of which shares its prefix with the one before it and is expanded when read."""

    def __init__(self, sequences: Iterable[np.ndarray]) -> None:
        self._arrays: list[TokenArray] = []
        for sequence in sequences:
            self._arrays.append(sharing_with(self._arrays[-1] if self._arrays else None, sequence))

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, index: Any) -> Any:
        return expand(self._arrays[operator.index(index)])
