"""The built-in operator `drop_near_duplicates`, which uses MinHash with locality-sensitive hashing.

A text's signature has one byte for each of 128 hash functions: that function's minimum over the text's character
5-grams. The share of equal bytes in two signatures estimates the Jaccard similarity of the texts. To find candidates
without a scan, each kept text is listed in 16 buckets, each of which is named for four of its minima.
"""

import base64
import hashlib
from typing import Literal

import numpy as np
from pydantic import Field

from rollbook.buffer.conversation import conversations
from rollbook.experience import Experience, episode_positions, episode_reward
from rollbook.operators.dependence import text_of
from rollbook.operators.state import State
from rollbook.plugins import Options
from rollbook.utils.rounding import same_reward

SHINGLE_LENGTH = 5
HASH_COUNT = 128
BUCKET_COUNT, MINIMA_PER_BUCKET = 16, 4
BUCKET_DEPTH = 8  # Only a bucket's newest texts are compared, which bounds the cost however many are stored.
_BLOCK = 4096  # shingles that are hashed at once

# Signatures are stored, so these constants must never change. NumPy does not promise that of its generators.
_MULTIPLIERS, _OFFSETS = np.frombuffer(hashlib.shake_128(b"minhash").digest(16 * HASH_COUNT), "<u8").reshape(2, -1) | 1


class DropNearDuplicates(Options):
    """Drops an episode whose text is nearly the same as that of one that it kept earlier in the run."""

    threshold: float = Field(0.8, ge=0.5, le=1)  # The Jaccard similarity from which two texts are duplicates.
    text: Literal["response", "prompt"] = "response"  # With "prompt", it compares prompts and drops whole groups.
    # A shorter response, such as "42", is a duplicate only under the same prompt.
    min_characters: int = Field(64, ge=0)

    def __call__(self, experiences: list[Experience], state: State) -> list[Experience]:
        if not any(record.prompt or record.response for record in experiences):
            return experiences  # The records of a game have no text to compare.
        episodes = [[experiences[position] for position in turns] for turns in episode_positions(experiences)]
        if self.text == "prompt":
            fingerprint = _Fingerprint(_user_text(episodes[0][0]), scope=f"prompt{_media_digest(episodes[0][0])}")
            if self._is_stored(fingerprint, state):
                return []
            fingerprint.store(state)
            return experiences
        kept: list[tuple[list[Experience], _Fingerprint]] = []
        for episode in episodes:
            fingerprint = self._fingerprint(episode)
            # Similar episodes of one group with different rewards are what the group teaches, so both stay.
            rivals = [other for turns, other in kept if same_reward(episode_reward(turns), episode_reward(episode))]
            is_in_group = any(self._is_near(fingerprint, other.signature) for other in rivals)
            if not is_in_group and not self._is_stored(fingerprint, state):
                kept.append((episode, fingerprint))
        for _, fingerprint in kept:
            fingerprint.store(state)
        return [record for episode, _ in kept for record in episode]

    def _fingerprint(self, episode: list[Experience]) -> "_Fingerprint":
        text = "\n".join(record.response for record in episode)
        if len(text) >= self.min_characters:
            return _Fingerprint(text, scope="response")
        return _Fingerprint(text, scope=f"of {episode[0].prompt}{_media_digest(episode[0])}")

    def _is_stored(self, fingerprint: "_Fingerprint", state: State) -> bool:
        buckets = state.histories(fingerprint.buckets, last=BUCKET_DEPTH)
        candidates = dict.fromkeys(key for bucket in buckets for key in bucket)
        signatures = (signature for history in state.histories(candidates, last=1) for signature in history)
        return any(self._is_near(fingerprint, base64.b64decode(signature)) for signature in signatures)

    def _is_near(self, fingerprint: "_Fingerprint", signature: bytes) -> bool:
        is_equal = np.frombuffer(fingerprint.signature, np.uint8) == np.frombuffer(signature, np.uint8)
        return bool(is_equal.mean() >= self.threshold)


class _Fingerprint:
    """A text's signature and buckets. Texts with different scopes never share a bucket."""

    def __init__(self, text: str, scope: str) -> None:
        minima = _minima(" ".join(text.casefold().split()))
        self.signature = (minima >> 32).astype(np.uint8).tobytes()
        salt = hashlib.sha256(scope.encode("utf-8", "surrogatepass")).digest()
        bands = minima[: BUCKET_COUNT * MINIMA_PER_BUCKET].reshape(BUCKET_COUNT, -1)
        self.buckets = [_short_key(salt + band.tobytes()) for band in bands]

    def store(self, state: State) -> None:
        key = _short_key(self.signature)
        state[key] = base64.b64encode(self.signature).decode()
        for bucket in self.buckets:
            state[bucket] = key


def _user_text(record: Experience) -> str:
    """Return a first turn's prompt without its system messages. A long shared one would make all prompts alike."""
    if not (rebuilt := conversations([record])):
        return record.prompt
    messages = rebuilt[0].messages[:-1]
    return "\n".join(text_of(message) for message in messages if message["role"] not in ("system", "developer"))


def _media_digest(record: Experience) -> str:
    """Tell apart prompts that have the same text and different images."""
    return "".join(hashlib.sha256(record.inputs[name].tobytes()).hexdigest() for name in sorted(record.inputs))


def _minima(text: str) -> np.ndarray:
    code_points = np.frombuffer(text.ljust(SHINGLE_LENGTH).encode("utf-32-le", "surrogatepass"), "<u4")
    count = len(code_points) - SHINGLE_LENGTH + 1
    shingles = np.zeros(count, np.uint64)
    for offset in range(SHINGLE_LENGTH):
        shingles = (shingles ^ code_points[offset : offset + count]) * _MULTIPLIERS[offset]
        shingles ^= shingles >> 32
    blocks = (shingles[start : start + _BLOCK, None] for start in range(0, count, _BLOCK))
    return np.min([(block * _MULTIPLIERS + _OFFSETS).min(axis=0) for block in blocks], axis=0).astype("<u8")


def _short_key(data: bytes) -> str:
    return base64.b64encode(hashlib.blake2b(data, digest_size=9).digest()).decode()
