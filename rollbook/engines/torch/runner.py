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
from rollbook.engines.torch.sequence import Burst, Sample, Sequence, TreePass, noise_for
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.devices import to_device
from rollbook.policy.sampling import SamplingParams, mask_unsampleable

if TYPE_CHECKING:
    from rollbook.engines.torch.bursts import BurstDecoder


class ModelRunner:
    def __init__(self, policy: LanguagePolicy, bursts: "BurstDecoder | None" = None) -> None:
        self._policy, self._bursts, self._device = policy, bursts, policy.module.device
        self.pool = KVPool()

    @torch.inference_mode()
    def run(self, batch: TreePass | Burst) -> list[Sample]:
        """Return the tokens that each of the batch's sequences has sampled."""
        self.pool.grow(batch.pool_size)
        if isinstance(batch, Burst):
            assert self._bursts
            return _sample_by_params(batch.sequences, functools.partial(self._bursts.decode, self.pool))
        logits, rows = self._on_tree(batch) if self._policy.shares_prefixes else self._one_at_a_time(batch)
        return _sample_by_params(batch.sequences, functools.partial(self._sample, logits, rows))

    def _on_tree(self, batch: TreePass) -> tuple[torch.Tensor, dict[Sequence, int]]:
        """Return the logits of the distinct sequences, and each sequence's row of them."""
        write = functools.partial(self.pool.write, to_device(np.array(list(batch.rows)), self._device))
        branches, media = [branch for _, branch in batch.branches], [sequence.media for sequence, _ in batch.branches]
        hidden = self._policy.hidden_states(branches, media, write)
        last_rows = np.array([batch.rows[sequence.last_slot] for sequence in batch.sequences], np.int64)
        distinct, rows = np.unique(last_rows, return_inverse=True)
        if not len(distinct):  # The pass has ended inside a long prompt.
            return hidden[:0], {}
        logits = self._policy.module.get_output_embeddings()(hidden[to_device(distinct, self._device)])
        return logits, dict(zip(batch.sequences, rows.tolist(), strict=True))

    def _one_at_a_time(self, batch: TreePass) -> tuple[torch.Tensor, dict[Sequence, int]]:
        logits = [self._hf_forward(sequence) for sequence in batch.sequences]
        rows = {sequence: row for row, sequence in enumerate(batch.sequences)}
        return torch.stack(logits) if logits else torch.empty(0), rows

    def _hf_forward(self, sequence: Sequence) -> torch.Tensor:
        """Return the next token's logits by the model's own forward pass, with the model's own kind of cache."""
        model, cache = self._policy.module, sequence.model_state.get("cache", {})
        tokens, media = (sequence.tokens[-1:], ()) if cache else (sequence.tokens, sequence.media)
        arguments = self._policy.forward_kwargs(np.array(tokens), media) | cache
        if model._supports_logits_to_keep():
            arguments["logits_to_keep"] = 1
        # Models with several rows of position ids keep the last sequence's shift on themselves, not in its cache.
        model.base_model.rope_deltas = sequence.model_state.get("rope_deltas")
        output = model(**arguments, use_cache=True)
        # The cache's name depends on the architecture and on the release of transformers.
        cache = {name: value for name, value in output.items() if name in ("cache", "past_key_values", "cache_params")}
        sequence.model_state = {"cache": cache, "rope_deltas": model.base_model.rope_deltas}
        logits: torch.Tensor = output.logits[0, -1]
        return logits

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
