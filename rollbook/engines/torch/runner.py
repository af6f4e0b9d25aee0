"""Run the model on a batch that the scheduler has made, and sample from its logits."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from rollbook.engines.torch import sampler
from rollbook.engines.torch.kv_cache import KVPool
from rollbook.engines.torch.padded import PaddedDecoder
from rollbook.engines.torch.sequence import Burst, Sample, Sequence, TreePass, noise_for
from rollbook.engines.torch.state_cache import StatePool
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.devices import to_device
from rollbook.policy.sampling import SamplingParams, mask_unsampleable
from rollbook.policy.tree_recurrence import StateCache

if TYPE_CHECKING:
    from rollbook.engines.torch.bursts import BurstDecoder


class ModelRunner:
    def __init__(self, policy: LanguagePolicy, bursts: "BurstDecoder | None" = None) -> None:
        self._policy, self._bursts, self._device = policy, bursts, policy.module.device
        self.pool, self.states = KVPool(), StatePool()
        self._padded = None if policy.shares_prefixes else PaddedDecoder(policy)

    def free(self) -> None:
        self.states = StatePool()
        self.pool.free()

    @torch.inference_mode()
    def run(self, batch: TreePass | Burst) -> list[Sample]:
        """Return the tokens that each of the batch's sequences has sampled."""
        self.pool.grow(batch.pool_size)
        if isinstance(batch, Burst):
            assert self._bursts
            return _sample_by_params(batch.sequences, functools.partial(self._bursts.decode, self.pool))
        logits, rows = self._padded.next_logits(batch.sequences) if self._padded else self._on_tree(batch)
        return _sample_by_params(batch.sequences, functools.partial(self._sample, logits, rows))

    def _on_tree(self, batch: TreePass) -> tuple[torch.Tensor, dict[Sequence, int]]:
        """Return the logits of the distinct sequences, and each sequence's row of them."""
        write = functools.partial(self.pool.write, to_device(np.array(list(batch.rows)), self._device))
        branches, media = [branch for _, branch in batch.branches], [sequence.media for sequence, _ in batch.branches]
        self.states.size = batch.state_pool_size
        state_cache = StateCache(self.states, batch.state_reads, batch.state_writes)
        hidden = self._policy.hidden_states(branches, media, write, state_cache)
        last_rows = np.array([batch.rows[sequence.last_slot] for sequence in batch.sequences], np.int64)
        distinct, rows = np.unique(last_rows, return_inverse=True)
        if not len(distinct):  # The pass has ended inside a long prompt.
            return hidden[:0], {}
        logits = self._policy.head(hidden[to_device(distinct, self._device)])
        return logits, dict(zip(batch.sequences, rows.tolist(), strict=True))

    def _sample(
        self, logits: torch.Tensor, rows: dict[Sequence, int], sequences: list[Sequence], sampling: SamplingParams
    ) -> list[Sample]:
        tokens, logprobs = sampler.draw(
            mask_unsampleable(logits, sampling),
            sampling.temperature or 1.0,
            self._noise(sequences, logits.shape[-1]),
            to_device(np.array([rows[sequence] for sequence in sequences]), self._device),
        )
        return [Sample([token], [logprob]) for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True)]

    def _noise(self, sequences: list[Sequence], vocab_size: int) -> torch.Tensor:
        return noise_for(sequences, 1, vocab_size, self._device)[0]


def _sample_by_params(
    sequences: list[Sequence], sample: Callable[[list[Sequence], SamplingParams], list[Sample]]
) -> list[Sample]:
    """Sample together the sequences that share sampling parameters. Usually only an evaluation's differ."""
    by_params = defaultdict(list)
    for sequence in sequences:
        by_params[sequence.sampling].append(sequence)
    samples: dict[Sequence, Sample] = {}
    for sampling, members in by_params.items():
        samples.update(zip(members, sample(members, sampling), strict=True))
    if not math.isfinite(sum(sum(logprobs) for _, logprobs in samples.values())):
        raise FloatingPointError("the model's logits are not finite")
    return [samples[sequence] for sequence in sequences]
