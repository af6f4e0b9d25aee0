"""Decode in batches with the model's own forward pass and cache, for a model that cannot run on the prefix tree.

Sequences that start together form a cohort, which has one cache and takes one forward pass for each token. A sequence
can leave a cache but not join it. So that late requests do not end up alone, a new cohort takes over the running
cohorts that are no larger than itself, and prefills them again.
"""

import inspect
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from rollbook.engines.torch.sequence import Sequence
from rollbook.policy import architecture, parity
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.devices import to_device
from rollbook.policy.vision.encoder import MediaSpans

log = logging.getLogger(__name__)

PREFILL_TOKENS = 4096  # A cohort's distinct prompts have at most this many tokens with padding, unless there is one.


class ModelCache:
    """A batch of token sequences in the model's own kind of cache. Shorter ones are padded on the left."""

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy, self._model = policy, policy.module
        self._takes_positions = "position_ids" in inspect.signature(self._model.forward).parameters
        self._cache: dict[str, Any] = {}
        self._row_count = 0
        self._mask: torch.Tensor | None = None
        self._rope_deltas: torch.Tensor | None = None

    @property
    def can_continue(self) -> bool:
        """Whether the model has returned a cache. If it has not, every token needs another prefill."""
        return bool(self._cache)

    def prefill(self, prompts: list[list[int]], media: MediaSpans = ()) -> torch.Tensor:
        """Return the logits after each prompt. With `media` there must be only one."""
        if media:
            return self._forward(self._policy.forward_kwargs(np.array(prompts[0]), media))
        lengths = np.array([len(prompt) for prompt in prompts])
        is_real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        tokens = np.full(is_real.shape, prompts[0][0])
        tokens[is_real] = np.concatenate(prompts)
        self._mask = None if is_real.all() else to_device(is_real.astype(np.int64), self._model.device)
        return self._forward({"input_ids": to_device(tokens, self._model.device)})

    def step(self, rows: list[int], tokens: list[int]) -> torch.Tensor:
        """Keep or repeat these rows and drop the others. Feed each a token, and return the next logits."""
        if rows != list(range(self._row_count)):
            index = to_device(np.array(rows), self._model.device)
            for cache in self._cache.values():
                cache.reorder_cache(index)
            self._mask = None if self._mask is None else self._mask[index]
            self._rope_deltas = None if self._rope_deltas is None else self._rope_deltas[index]
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward({"input_ids": to_device(np.array(tokens)[:, None], self._model.device)})

    def _forward(self, arguments: dict[str, Any]) -> torch.Tensor:
        if self._mask is not None:
            arguments["attention_mask"] = self._mask
            if self._takes_positions:
                positions = (self._mask.cumsum(1) - 1).clamp(min=0)
                arguments["position_ids"] = positions[:, -arguments["input_ids"].shape[1] :]
        if self._model._supports_logits_to_keep():
            arguments["logits_to_keep"] = 1
        # Models with several rows of position ids keep the last batch's shift on themselves, not in its cache.
        self._model.base_model.rope_deltas = self._rope_deltas
        output = self._model(**arguments, **self._cache, use_cache=True)
        self._rope_deltas, self._row_count = self._model.base_model.rope_deltas, len(output.logits)
        caches = [(name, value) for name, value in output.items() if hasattr(value, "reorder_cache")]
        self._cache = dict(caches[:1])  # Its name depends on the architecture and on the release of transformers.
        logits: torch.Tensor = output.logits[:, -1]
        return logits


class PaddedDecoder:
    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy, self._may_pad = policy, _ignores_left_padding(policy)

    def next_logits(self, sequences: list[Sequence]) -> tuple[torch.Tensor, dict[Sequence, int]]:
        """Return the logits of the sequences' next tokens, and each sequence's row of them."""
        cohorts: dict[ModelCache, list[Sequence]] = defaultdict(list)
        newcomers: dict[Hashable, list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            if sequence.model_cache and sequence.model_cache.can_continue:
                cohorts[sequence.model_cache].append(sequence)
            else:
                newcomers[self._kind(sequence)].append(sequence)
        logits: list[torch.Tensor] = []
        order: list[Sequence] = []
        for kind, members in newcomers.items():
            for cache, running in sorted(cohorts.items(), key=lambda cohort: len(cohort[1])):
                is_compatible = all(self._kind(sequence) == kind for sequence in running)
                if is_compatible and len(running) <= len(members) and len(list(_split(members + running))) == 1:
                    members += cohorts.pop(cache)
            for cohort in _split(members):
                logits.append(self._prefill(cohort))
                order += cohort
        for cache, members in cohorts.items():
            logits.append(self._step(cache, members))
            order += members
        return torch.cat(logits) if logits else torch.empty(0), {sequence: row for row, sequence in enumerate(order)}

    def _kind(self, sequence: Sequence) -> Hashable:
        """Return a key that is equal for sequences that can be prefilled together."""
        if sequence.media:
            return self._policy.prefix_keys(np.array(sequence.tokens), sequence.media).tobytes()
        return None if self._may_pad else len(sequence.tokens)

    def _prefill(self, members: list[Sequence]) -> torch.Tensor:
        """Compute each distinct prompt once. The first step copies its row of the cache for the whole group."""
        cache = ModelCache(self._policy)
        prompts: dict[tuple[int, ...], int] = {}
        for sequence in members:
            sequence.model_cache, sequence.cache_row = cache, prompts.setdefault(tuple(sequence.tokens), len(prompts))
        logits = cache.prefill(list(map(list, prompts)), members[0].media)
        return logits[[sequence.cache_row for sequence in members]]

    def _step(self, cache: ModelCache, members: list[Sequence]) -> torch.Tensor:
        logits = cache.step([sequence.cache_row for sequence in members], [sequence.tokens[-1] for sequence in members])
        for row, sequence in enumerate(members):
            sequence.cache_row = row
        return logits


def _split(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    """Yield cohorts of sequences of similar length, each small enough to prefill at once."""
    cohort: list[Sequence] = []
    prompts: set[tuple[int, ...]] = set()
    for sequence in sorted(sequences, key=lambda sequence: (len(sequence.tokens), sequence.tokens)):
        prompt = tuple(sequence.tokens)
        if cohort and prompt not in prompts and (len(prompts) + 1) * len(prompt) > PREFILL_TOKENS:
            yield cohort
            cohort, prompts = [], set()
        cohort.append(sequence)
        prompts.add(prompt)
    yield cohort


def _ignores_left_padding(policy: LanguagePolicy) -> bool:
    """Return whether a padded sequence gets the logits that it gets alone. Some recurrent models ignore the mask."""
    if architecture.has_length_dependent_rope(policy.module.config.get_text_config()):
        return False
    short, long = (policy.random_tokens(min(length, policy.max_model_len), length).tolist() for length in (3, 8))
    try:
        with parity.in_float32(policy.module):
            expected = ModelCache(policy).prefill([short])[0]
            cache = ModelCache(policy)
            cache.prefill([short[:-1], long[:-1]])
            logits = cache.step([0], short[-1:]) if cache.can_continue else ModelCache(policy).prefill([short, long])
    except Exception:  # The model can be of any architecture, and need not accept a mask.
        log.debug("The model fails on a left-padded batch.", exc_info=True)
        return False
    return parity.logits_agree(logits[0], expected)
