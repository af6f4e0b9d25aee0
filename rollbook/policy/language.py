"""A causal language model as a policy: on the prefix tree where that is exact, else padded in the plain way."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from rollbook import media
from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.policy import Scores, batching, cpu_decoding, cpu_training, distribution, probe, tree
from rollbook.policy.distribution import Sampling
from rollbook.policy.lora import Adapter
from rollbook.policy.sight import Places, Sight
from rollbook.policy.vocabulary import Vocabulary

log = logging.getLogger(__name__)

CHUNK_LOGITS = 2**25  # logits made at once
KEPT_CHUNKS = 3  # more than these are not kept for the backward pass, but made again


class LanguagePolicy:
    def __init__(
        self,
        model: Any,
        vocabulary: Vocabulary,
        max_model_len: int | None = None,
        share_prefixes: bool = True,
        dtype: torch.dtype = torch.float32,
        adapter: Adapter | None = None,
    ) -> None:
        """`model` is in float32, and `dtype` is that of the arithmetic."""
        self.module, self.vocabulary = model.eval(), vocabulary  # dropout stays off, or training would score otherwise
        self.size: int = len(model.get_input_embeddings().weight)
        self.hidden_size: int = model.get_output_embeddings().in_features
        self.max_model_len, self.dtype, self._adapter = context_of(model.config, max_model_len), dtype, adapter
        self.sight = Sight(model, vocabulary.processor) if vocabulary.processor else None
        obstacle = probe.enable_tree(model, self.sight) if share_prefixes else "share_prefixes is off"
        self.shares_prefixes = obstacle is None
        if obstacle:
            log.info("this model takes the plain path, without shared prefixes: %s", obstacle)
        if self.sight:  # a sampled placeholder would stand for a picture that is not there
            never = torch.tensor(self.sight.processor.placeholders)
            head = model.get_output_embeddings()
            head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, never.to(logits.device), -1e9))

    def save(self, folder: Path) -> None:
        (self._adapter.save if self._adapter else self.module.save_pretrained)(folder)
        self.vocabulary.save(folder)

    def only_sample(self) -> None:
        """An engine needs no master weights. Buffers, such as RoPE's frequencies, keep their precision."""
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(self.dtype)
        if self.module.device.type == "cpu" and self.dtype == torch.float32:
            cpu_decoding.speed_up(self.module)

    def train_unsharded(self) -> None:
        if self.module.device.type == "cpu" and self.dtype == torch.float32:
            cpu_training.speed_up(self.module)

    def checkpoint_layers(self) -> None:
        """transformers' own switch works only in training mode, which would also turn dropout on."""
        for layer in self.module.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def layers(self) -> list[torch.nn.Module]:
        """The text decoder's, each of which runs exactly once in a call of `score` on a micro-batch."""
        return [each for each in tree.decoder_of(self.module).modules() if isinstance(each, GradientCheckpointingLayer)]

    def places(self, tokens: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Places:
        """Where a sequence's images and videos are. Raises ValueError if the two do not belong together."""
        if self.sight:
            return self.sight.processor.locate(tokens, media.from_inputs(inputs))
        if inputs:
            raise ValueError("this model takes text only")
        return []

    def keys(self, tokens: np.ndarray, places: Places) -> np.ndarray:
        """What tells one prefix from another."""
        return self.sight.keys(tokens, places) if self.sight else tokens

    def hidden_states(
        self, branches: Sequence[tree.Branch], places: Sequence[Places], keep: tree.Keep | None = None
    ) -> torch.Tensor:
        inputs = self.sight.decoder_inputs(branches, places) if self.sight and any(places) else None
        return tree.hidden_states(self.module, branches, keep, inputs)

    def arguments(self, tokens: np.ndarray, places: Places) -> dict[str, Any]:
        """One sequence, for the model's own forward pass."""
        if self.sight and places:
            return self.sight.tensors(tokens, [medium for _, medium in places])
        return {"input_ids": torch.tensor(tokens[None], device=self.module.device).long()}

    def refusal(self, record: Experience) -> str | None:
        if not record.action_mask.any():
            return None
        if len(record.tokens) > self.max_model_len:
            return "max_model_len"
        if record.tokens.max() >= self.size:
            return "token_outside_vocabulary"
        try:
            self.places(record.tokens, record.inputs)
        except ValueError:
            return "inputs_do_not_match"
        return "first_token_on_mask" if record.action_mask[0] else None

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        contexts = [self._context(record) for record in records]
        return (
            batching.on_tree(contexts, budget) if self.shares_prefixes else batching.padded(records, contexts, budget)
        )

    def score(self, records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> Scores:
        if not self.shares_prefixes and len(records) > 1 and any(record.inputs for record in records):
            apart = zip(*(self.score([record], entropy, hidden) for record in records), strict=True)
            return Scores(*(None if own[0] is None else torch.cat(own) for own in apart))  # type: ignore[arg-type]
        before = [np.flatnonzero(record.action_mask) - 1 for record in records]  # the positions that predict them
        with torch.autocast(self.module.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.shares_prefixes:
                states, rows = self._on_tree(records, before)
                figures = self._score(states, self.module.get_output_embeddings(), rows, records, entropy)
            else:
                logits, states, rows = self._padded(records, before)
                figures = self._score(logits, lambda chunk: chunk, rows, records, entropy)
        states = states[torch.from_numpy(np.concatenate(rows)).to(states.device)].float() if hidden else states
        return Scores(figures[0], figures[1] if entropy else None, hidden=states if hidden else None)

    def _on_tree(
        self, records: Sequence[Experience], before: list[np.ndarray]
    ) -> tuple[torch.Tensor, list[np.ndarray]]:
        """Hidden states, and the rows of them that each record needs."""
        contexts = [self._context(record) for record in records]
        order = batching.tree_order(contexts)
        branches = tree.merge([contexts[position] for position in order])
        paths = dict(zip(order, branches, strict=True))
        states = self.hidden_states(branches, [self.places(records[p].tokens, records[p].inputs) for p in order])
        return states, [paths[position].path[predicting] for position, predicting in enumerate(before)]

    def _context(self, record: Experience) -> np.ndarray:
        """The keys of the tokens that must be computed: those before the last one on the mask."""
        keys = self.keys(record.tokens, self.places(record.tokens, record.inputs))
        return keys[: np.flatnonzero(record.action_mask)[-1]]

    def _padded(
        self, records: Sequence[Experience], before: list[np.ndarray]
    ) -> tuple[torch.Tensor, torch.Tensor, list[np.ndarray]]:
        """The model's own logits, the hidden states behind them, and the rows that each record needs."""
        if records[0].inputs:
            arguments = self.arguments(records[0].tokens, self.places(records[0].tokens, records[0].inputs))
        else:  # padding is on the right, where a causal model's real tokens cannot see it
            contexts = [torch.tensor(self._context(record), device=self.module.device).long() for record in records]
            arguments = {"input_ids": torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True)}
        columns = np.arange(arguments["input_ids"].shape[1])
        if self.module._supports_logits_to_keep():
            columns = np.unique(np.concatenate(before))
            arguments["logits_to_keep"] = torch.from_numpy(columns).to(self.module.device)
        states: list[torch.Tensor] = []
        with self.module.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0])):
            logits = self.module(**arguments, use_cache=False).logits
        return (
            logits.flatten(0, 1),
            states[0].flatten(0, 1),
            [row * len(columns) + np.searchsorted(columns, p) for row, p in enumerate(before)],
        )

    def _score(
        self,
        states: torch.Tensor,
        head: Callable[..., Any],
        rows: list[np.ndarray],
        records: Sequence[Experience],
        entropy: bool,
    ) -> torch.Tensor:
        """Logits are made once for each distinct row, a chunk at a time."""
        all_rows = np.concatenate(rows)
        tokens = np.concatenate([record.tokens[record.action_mask] for record in records]).astype(np.int64)
        alike: dict[Sampling, list[int]] = defaultdict(list)
        start = 0
        for record, own in zip(records, rows, strict=True):
            alike[Sampling(record.temperature, record.top_p, record.top_k)].extend(range(start, start + len(own)))
            start += len(own)

        def run(chunk: torch.Tensor, row: torch.Tensor, chosen: torch.Tensor, sampling: Sampling) -> torch.Tensor:
            logprobs = distribution.score(logits := head(chunk), row, chosen, sampling)
            return torch.stack([logprobs, distribution.entropy(logits, sampling)[row]]) if entropy else logprobs[None]

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(states.device)

        scores: list[torch.Tensor] = []
        places, step = [], max(1, CHUNK_LOGITS // self.size)
        for sampling, listed in alike.items():
            targets = np.array(listed)
            distinct, row = np.unique(all_rows[targets], return_inverse=True)
            for index, chunk in enumerate(states[tensor(distinct)].split(step)):
                inside = row // step == index
                arguments = (chunk, tensor(row[inside] % step), tensor(tokens[targets[inside]]), sampling)
                is_kept = len(scores) < (1 if entropy else KEPT_CHUNKS)  # the entropy keeps three times as much
                scores.append(run(*arguments) if is_kept else checkpoint(run, *arguments, use_reentrant=False))
                places.append(targets[inside])
        return torch.cat(scores, dim=1)[:, tensor(np.argsort(np.concatenate(places)))]


def context_of(config: Any, max_model_len: int | None) -> int:
    own_limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    if max_model_len and max_model_len > own_limit:
        raise ConfigError(f"model.max_model_len is {max_model_len}, but the model's context is {own_limit} tokens.")
    return max_model_len or own_limit
