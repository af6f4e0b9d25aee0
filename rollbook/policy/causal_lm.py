"""A causal language model as a policy: on the prefix tree where that is exact, else padded in the plain way."""

import functools
import logging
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
from rollbook.policy import prefix_tree, tree_support
from rollbook.policy.base import PolicyOutput
from rollbook.policy.cpu import decode, train
from rollbook.policy.devices import to_device
from rollbook.policy.head import plain_scores, targets_of
from rollbook.policy.lora import Adapter
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.vision.encoder import Places, VisionEncoder
from rollbook.utils.token_arrays import SharedSequences

log = logging.getLogger(__name__)


class LanguagePolicy:
    def __init__(
        self,
        model: Any,
        vocabulary: ChatTokenizer,
        max_model_len: int | None = None,
        share_prefixes: bool = True,
        dtype: torch.dtype = torch.float32,
        adapter: Adapter | None = None,
    ) -> None:
        """`dtype` is the compute precision. The model's weights are in that, or in float32."""
        self.module, self.vocabulary = model.eval(), vocabulary  # dropout stays off, or training would score otherwise
        self.size: int = len(model.get_input_embeddings().weight)
        self.hidden_size: int = model.get_output_embeddings().in_features
        self.max_model_len, self.dtype, self._adapter = context_of(model.config, max_model_len), dtype, adapter
        self._autocasts = dtype != torch.float32  # Until the weights themselves are rounded.
        self.checkpoint_above: int | None = None
        self._is_checkpointing = False
        self.packs_attention = True  # Where the device and the dtype allow it.
        self.fused_head: Callable[..., torch.Tensor] | None = None
        self.sight = VisionEncoder(model, vocabulary.processor) if vocabulary.processor else None
        obstacle = tree_support.enable_tree(model, self.sight) if share_prefixes else "share_prefixes is off"
        self.shares_prefixes = obstacle is None
        if obstacle:
            log.info("this model takes the plain path, without shared prefixes: %s", obstacle)
        if self.sight:  # a sampled placeholder would stand for a picture that is not there
            head = model.get_output_embeddings()
            head.register_buffer(
                "never_sampled", torch.tensor(self.sight.processor.placeholders).to(model.device), False
            )
            head.register_forward_hook(lambda module, _, logits: logits.index_fill(-1, module.never_sampled, -1e9))
        self.position_rows = self.sight.position_rows if self.sight else 1

    def save(self, folder: Path) -> None:
        (self._adapter.save if self._adapter else self.module.save_pretrained)(folder)
        self.vocabulary.save(folder)

    def leave_tree(self) -> None:
        """Take the plain padded path from now on."""
        prefix_tree.decoder_of(self.module).set_attn_implementation("sdpa")
        self.shares_prefixes = False

    def round_weights(self) -> None:
        """Hold every weight in the compute precision. Buffers, such as RoPE's frequencies, keep their own."""
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(self.dtype)
        self._autocasts = False

    def prepare_for_inference(self) -> None:
        self.round_weights()
        if self.module.device.type == "cpu" and self.dtype == torch.float32:
            decode.speed_up(self.module)

    def apply_cpu_kernels(self) -> None:
        if self.module.device.type == "cpu" and self.dtype == torch.float32:
            train.speed_up(self.module)

    def enable_gradient_checkpointing(self, above: int = 0) -> None:
        """Use gradient checkpointing for micro-batches of more than `above` tokens.

        transformers' own switch works only in training mode, which would also turn dropout on.
        """
        if self.checkpoint_above is None:
            for layer in self.module.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = functools.partial(self._run_layer, layer.forward)
        self.checkpoint_above = above

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._is_checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)

    def _begin_micro_batch(self, tokens: int) -> None:
        self._is_checkpointing = self.checkpoint_above is not None and tokens > self.checkpoint_above

    def layers(self) -> list[Any]:
        """The text decoder's, each of which runs exactly once in a call of `score` on a micro-batch."""
        return prefix_tree.layers_of(self.module)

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

    def position_shift(self, places: Places) -> np.ndarray:
        """Return how far each row of position ids is from a token's index, for the text after these media."""
        return self.sight.position_shift(places) if self.sight else np.zeros(1, np.int64)

    def random_tokens(self, count: int, seed: int) -> np.ndarray:
        """Return text tokens for a start-up check. Low ids are the common ones, which a model knows well."""
        ids = np.setdiff1d(np.arange(min(self.size, 5000)), self.sight.processor.placeholders if self.sight else [])
        return np.random.default_rng(seed).choice(ids, count)

    def hidden_states(
        self, branches: Sequence[prefix_tree.Branch], places: Sequence[Places], keep: prefix_tree.Keep | None = None
    ) -> torch.Tensor:
        inputs = self.sight.decoder_inputs(branches, places) if self.sight and any(places) else None
        return prefix_tree.hidden_states(self.module, branches, keep, inputs, self.packs_attention)

    def arguments(self, tokens: np.ndarray, places: Places) -> dict[str, Any]:
        """One sequence, for the model's own forward pass."""
        if self.sight and places:
            return self.sight.tensors(tokens, [medium for _, medium in places])
        return {"input_ids": torch.tensor(tokens[None], device=self.module.device).long()}

    def validate_record(self, record: Experience) -> str | None:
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
        contexts = SharedSequences(map(self._context, records))
        return (
            prefix_tree.split_by_tree_nodes(contexts, budget)
            if self.shares_prefixes
            else prefix_tree.split_by_padded_tokens(records, contexts, budget)
        )

    def score(self, records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> PolicyOutput:
        if not self.shares_prefixes and len(records) > 1 and any(record.inputs for record in records):
            apart = zip(*(self.score([record], entropy, hidden) for record in records), strict=True)
            return PolicyOutput(*(None if own[0] is None else torch.cat(own) for own in apart))  # type: ignore[arg-type]
        before = [np.flatnonzero(record.action_mask) - 1 for record in records]  # the positions that predict them
        with torch.autocast(self.module.device.type, self.dtype, enabled=self._autocasts):
            if self.shares_prefixes:
                states, rows = self._on_tree(records, before)
                targets = targets_of(records, rows)
                if self.fused_head:
                    scores = self.fused_head(states, targets, entropy, self._is_checkpointing)
                else:
                    scores = plain_scores(states, self.module.get_output_embeddings(), targets, entropy, self.size)
            else:
                logits, states, rows = self._padded(records, before)
                scores = plain_scores(logits, lambda chunk: chunk, targets_of(records, rows), entropy, self.size)
        states = states[to_device(np.concatenate(rows), states.device)].float() if hidden else states
        return PolicyOutput(scores[0], scores[1] if entropy else None, hidden=states if hidden else None)

    def _on_tree(
        self, records: Sequence[Experience], before: list[np.ndarray]
    ) -> tuple[torch.Tensor, list[np.ndarray]]:
        """Hidden states, and the rows of them that each record needs."""
        contexts = SharedSequences(map(self._context, records))
        order = prefix_tree.tree_order(contexts)
        branches = prefix_tree.merge(SharedSequences(contexts[position] for position in order))
        self._begin_micro_batch(sum(len(branch.tokens) for branch in branches))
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
            contexts = [to_device(self._context(record).astype(np.int64), self.module.device) for record in records]
            arguments = {"input_ids": torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True)}
        self._begin_micro_batch(arguments["input_ids"].numel())
        columns = np.arange(arguments["input_ids"].shape[1])
        if self.module._supports_logits_to_keep():
            columns = np.unique(np.concatenate(before))
            arguments["logits_to_keep"] = to_device(columns, self.module.device)
        states: list[torch.Tensor] = []
        with self.module.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0])):
            logits = self.module(**arguments, use_cache=False).logits
        return (
            logits.flatten(0, 1),
            states[0].flatten(0, 1),
            [row * len(columns) + np.searchsorted(columns, p) for row, p in enumerate(before)],
        )


def context_of(config: Any, max_model_len: int | None) -> int:
    own_limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    if max_model_len and max_model_len > own_limit:
        raise ConfigError(f"model.max_model_len is {max_model_len}, but the model's context is {own_limit} tokens.")
    return max_model_len or own_limit
