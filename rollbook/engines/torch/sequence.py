"""A request inside the engine, and the batches that the scheduler makes of such requests."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from rollbook.engines.base import SequenceState
from rollbook.engines.torch.kv_cache import ROOT
from rollbook.engines.torch.sampler import gumbel_noise
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.prefix_tree import Branch
from rollbook.policy.sampling import SamplingParams

if TYPE_CHECKING:
    from rollbook.engines.torch.padded import ModelCache

_PRIVATE_ROOTS = itertools.count(ROOT - 1, -1)


class Sequence:
    """A prompt with its response so far, and the slots that it holds while it runs."""

    def __init__(self, response: SequenceState, policy: LanguagePolicy) -> None:
        self.response, request = response, response.request
        prompt = np.array(request.tokens)
        self.media = policy.media_spans(prompt, request.inputs)
        # On the prefix tree, an image's tokens are replaced by a key that tells it from other images.
        self.tokens: list[int] = (policy.prefix_keys(prompt, self.media) if policy.shares_prefixes else prompt).tolist()
        self.root = ROOT if policy.shares_prefixes else next(_PRIVATE_ROOTS)
        self.sampling = SamplingParams(request.temperature, request.top_p, request.top_k)
        self.seed = request.seed
        self.forget()

    def forget(self) -> None:
        """Drop the sequence's cached state. The tokens stay, so the sequence can start again from them."""
        self.path = np.empty(0, np.int64)  # The slot of each token that has one.
        self.reserved: list[int] = []  # Slots for the tokens of the next burst.
        self.computed = 0  # This many slots of the path are known to be filled.
        self.state_slot: int | None = None  # The slot whose recurrent state this sequence will continue from.
        self.model_cache: ModelCache | None = None  # A model that is not on the prefix tree has its own kind of cache.
        self.cache_row = 0

    @property
    def last_slot(self) -> int:
        return int(self.path[-1]) if len(self.path) else self.root

    @property
    def tokens_left(self) -> int:
        return self.response.max_new_tokens - len(self.response.tokens)

    @property
    def is_finished(self) -> bool:
        return self.response.result is not None


def noise_for(sequences: list[Sequence], steps: int, vocab_size: int, device: torch.device) -> torch.Tensor:
    """Return the noise of each sequence's next tokens. Prefill and bursts must derive it in the same way."""
    positions = [len(sequence.response.tokens) for sequence in sequences]
    return gumbel_noise([sequence.seed for sequence in sequences], positions, steps, vocab_size, device)


@dataclass
class TreePass:
    """One forward pass over the tokens that are not cached yet. It serves for prefill, and for decoding on a CPU."""

    pool_size: int
    branches: list[tuple[Sequence, Branch]] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)  # The row in this pass of each slot that it fills.
    sequences: list[Sequence] = field(default_factory=list)  # Those that reach their last token, and sample one more.
    state_pool_size: int = 0
    state_reads: dict[int, int] = field(default_factory=dict)  # The row of each slot whose recurrent state it reads.
    state_writes: dict[int, int] = field(default_factory=dict)


@dataclass
class Burst:
    """Several decoding passes in a row. Each sequence samples as many tokens as it has reserved slots."""

    pool_size: int
    sequences: list[Sequence]


class Sample(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
