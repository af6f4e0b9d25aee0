"""A causal language model as a policy. It runs on a prefix tree where that is exact, or else on padded batches."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from rollbook import media
from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.policy import architecture, parity, prefix_tree
from rollbook.policy.base import PolicyOutput
from rollbook.policy.cpu import decode, train
from rollbook.policy.devices import to_device
from rollbook.policy.head import Head, chunked_scores, logits_of, run_without_logits, targets_of
from rollbook.policy.lora import LoraAdapter
from rollbook.policy.saving import save_model
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.tree_attention import Branch, KVCacheWrite
from rollbook.policy.tree_recurrence import StateCache, TreeRecurrence
from rollbook.policy.vision.encoder import MediaSpans, VisionEncoder
from rollbook.utils.token_arrays import SharedSequences

log = logging.getLogger(__name__)


class LanguagePolicy:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: ChatTokenizer,
        max_model_len: int | None = None,
        share_prefixes: bool = True,
        dtype: torch.dtype = torch.float32,
        adapter: LoraAdapter | None = None,
    ) -> None:
        """Wrap a model that computes in `dtype`. Its weights must be in that dtype or in float32."""
        # NVIDIA's containers turn TF32 on. Its rounding would fail the probe below, and so turn off every fast path.
        torch.set_float32_matmul_precision("highest")
        self.module = model.eval()  # Dropout stays off, or the trainer's logprobs would differ from the sampler's.
        self.tokenizer, self.dtype, self._adapter = tokenizer, dtype, adapter
        self.vocab_size: int = len(model.get_input_embeddings().weight)
        self.hidden_size: int = model.get_output_embeddings().in_features
        self.max_model_len = context_length(model.config, max_model_len)
        self._use_autocast = dtype != torch.float32  # This holds until the weights themselves are cast.
        self.checkpoint_above: int | None = None
        self._is_checkpointing = False
        self.allow_varlen = True
        self.fused_head: Callable[..., torch.Tensor] | None = None
        self.vision = VisionEncoder(model, tokenizer.processor) if tokenizer.processor else None
        decoder = prefix_tree.decoder_of(model)
        if architecture.score_change(decoder):  # Some releases of transformers choose SDPA, which ignores soft caps.
            decoder.set_attn_implementation("eager")
        self._model_attention = decoder.config._attn_implementation
        self._is_hybrid = bool(architecture.delta_nets(decoder))
        self.path = architecture.path_of(model, share_prefixes, with_images=bool(self.vision))
        if self.shares_prefixes and (obstacle := parity.enable_tree(model, self.vision)):
            self.path = architecture.ModelPath(obstacle)
        if not self.shares_prefixes:
            log.info("This model runs on %s.", self.path)
        if self.vision:  # A sampled placeholder token would stand for an image that does not exist.
            head = model.get_output_embeddings()
            placeholders = torch.tensor(self.vision.processor.placeholders).to(model.device)
            head.register_buffer("never_sampled", placeholders, persistent=False)
            head.register_forward_hook(lambda module, _, logits: logits.index_fill(-1, module.never_sampled, -1e9))
        self.position_rows = self.vision.position_rows if self.vision else 1

    @property
    def shares_prefixes(self) -> bool:
        return self.path.shares_prefixes

    @property
    def has_tree_recurrence(self) -> bool:
        """Whether the model has recurrent layers that run on the prefix tree."""
        return self._is_hybrid and self.shares_prefixes

    def save(self, folder: Path) -> None:
        save_model(self.module, self.tokenizer, self._adapter, folder)

    def disable_prefix_sharing(self) -> None:
        prefix_tree.decoder_of(self.module).set_attn_implementation(self._model_attention)
        self.path = architecture.ModelPath("its logprobs differ on a prefix tree")

    def cast_weights(self) -> None:
        """Cast every parameter to the compute precision. Buffers, such as RoPE's frequencies, keep their dtype."""
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(self.dtype)
        self._use_autocast = False

    def prepare_for_inference(self) -> None:
        self.cast_weights()
        if self.module.device.type == "cpu" and self.dtype == torch.float32:
            decode.patch_model(self.module)

    def apply_cpu_kernels(self) -> None:
        if self.module.device.type == "cpu" and self.dtype == torch.float32:
            train.patch_model(self.module)

    def enable_gradient_checkpointing(self, above: int = 0) -> None:
        """Use gradient checkpointing for micro-batches of more than `above` tokens.

        transformers' own switch works only in training mode, which would also turn dropout on.
        """
        if self.checkpoint_above is None:
            for layer in self.module.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = functools.partial(self._run_layer, layer.forward)
        self.checkpoint_above = above

    def _run_layer(self, forward: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if self._is_checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    def _choose_checkpointing(self, token_count: int) -> None:
        self._is_checkpointing = self.checkpoint_above is not None and token_count > self.checkpoint_above

    def layers(self) -> list[GradientCheckpointingLayer]:
        """Return the text decoder's layers. Each runs exactly once when `score` is called on a micro-batch."""
        return prefix_tree.layers_of(self.module)

    def media_spans(self, tokens: np.ndarray, inputs: Mapping[str, np.ndarray]) -> MediaSpans:
        """Return where the images and videos in `inputs` start among `tokens`. Raise ValueError if they don't match."""
        if self.vision:
            return self.vision.processor.locate(tokens, media.from_inputs(inputs))
        if inputs:
            raise ValueError("this model takes text only")
        return []

    def prefix_keys(self, tokens: np.ndarray, spans: MediaSpans) -> np.ndarray:
        """Return the ids by which prefixes are compared: the tokens, with a distinct id for each image or video."""
        return self.vision.prefix_keys(tokens, spans) if self.vision else tokens

    def position_shift(self, spans: MediaSpans) -> np.ndarray:
        """Return position id minus token index for the text after these media, for each row of position ids."""
        return self.vision.position_shift(spans) if self.vision else np.zeros(1, np.int64)

    def random_tokens(self, count: int, seed: int) -> np.ndarray:
        """Return random text tokens for a start-up check. They have low ids, which are the common tokens."""
        placeholders = self.vision.processor.placeholders if self.vision else []
        return np.random.default_rng(seed).choice(
            np.setdiff1d(np.arange(min(self.vocab_size, 5000)), placeholders), count
        )

    def hidden_states(
        self,
        branches: Sequence[Branch],
        spans: Sequence[MediaSpans],
        write_cache: KVCacheWrite | None = None,
        state_cache: StateCache | None = None,
    ) -> torch.Tensor:
        """Run the model on a prefix tree, and return the last hidden state of each new node: [nodes, hidden]."""
        inputs = self.vision.decoder_inputs(branches, spans) if self.vision and any(spans) else None
        recurrence = TreeRecurrence(branches, state_cache, self.module.device) if self._is_hybrid else None
        return prefix_tree.hidden_states(self.module, branches, write_cache, inputs, self.allow_varlen, recurrence)

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """Return the logits for rows of `hidden_states`."""
        return logits_of(self.module, states)

    def forward_kwargs(self, tokens: np.ndarray, spans: MediaSpans) -> dict[str, Any]:
        """Return the keyword arguments with which the model's own forward pass runs on one sequence."""
        if self.vision and spans:
            return self.vision.forward_kwargs(tokens, [item for _, item in spans])
        return {"input_ids": torch.tensor(tokens[None], device=self.module.device).long()}

    def validate_record(self, record: Experience) -> str | None:
        if not record.action_mask.any():
            return None
        if len(record.tokens) > self.max_model_len:
            return "max_model_len"
        if record.tokens.max() >= self.vocab_size:
            return "token_outside_vocabulary"
        try:
            self.media_spans(record.tokens, record.inputs)
        except ValueError:
            return "inputs_do_not_match"
        return "first_token_on_mask" if record.action_mask[0] else None

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        contexts = SharedSequences(map(self._context, records))
        if self.shares_prefixes:
            return prefix_tree.split_by_tree_nodes(contexts, budget)
        return prefix_tree.split_by_padded_tokens(records, contexts, budget)

    def score(self, records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> PolicyOutput:
        if not self.shares_prefixes and len(records) > 1 and any(record.inputs for record in records):
            # Records with media cannot be padded into one batch, so each is scored alone.
            fields = zip(*(self.score([record], entropy, hidden) for record in records), strict=True)
            return PolicyOutput(*(None if parts[0] is None else torch.cat(parts) for parts in fields))  # type: ignore[arg-type]
        positions = [np.flatnonzero(record.action_mask) - 1 for record in records]  # These predict the trained tokens.
        with torch.autocast(self.module.device.type, self.dtype, enabled=self._use_autocast):
            forward = self._forward_tree if self.shares_prefixes else self._forward_padded
            states, rows, head = forward(records, positions)
            targets = targets_of(records, rows)
            if self.fused_head:
                scores = self.fused_head(states, targets, entropy, self._is_checkpointing)
            else:
                scores = chunked_scores(states, head, targets, entropy, self.vocab_size)
        token_states = states[to_device(np.concatenate(rows), states.device)].float() if hidden else None
        return PolicyOutput(scores[0], scores[1] if entropy else None, hidden=token_states)

    def _context(self, record: Experience) -> np.ndarray:
        """Return the prefix keys of the tokens that must be computed, which are those before the last trained token."""
        keys = self.prefix_keys(record.tokens, self.media_spans(record.tokens, record.inputs))
        return keys[: np.flatnonzero(record.action_mask)[-1]]

    def _forward_tree(
        self, records: Sequence[Experience], positions: list[np.ndarray]
    ) -> tuple[torch.Tensor, list[np.ndarray], Head]:
        """Return the hidden states [nodes, hidden], each record's rows that hold its `positions`, and the head."""
        contexts = SharedSequences(map(self._context, records))
        order = prefix_tree.tree_order(contexts)
        branches = prefix_tree.merge(SharedSequences(contexts[index] for index in order))
        self._choose_checkpointing(sum(len(branch.tokens) for branch in branches))
        spans = [self.media_spans(records[index].tokens, records[index].inputs) for index in order]
        branch_of = dict(zip(order, branches, strict=True))
        rows = [branch_of[index].path[positions[index]] for index in range(len(records))]
        return self.hidden_states(branches, spans), rows, self.head

    def _forward_padded(
        self, records: Sequence[Experience], positions: list[np.ndarray]
    ) -> tuple[torch.Tensor, list[np.ndarray], Head]:
        """Return the same as `_forward_tree`, by the model's own forward pass."""
        if records[0].inputs:
            kwargs = self.forward_kwargs(records[0].tokens, self.media_spans(records[0].tokens, records[0].inputs))
        else:  # The padding is on the right, where a causal model's real tokens cannot see it.
            contexts = [to_device(self._context(record).astype(np.int64), self.module.device) for record in records]
            kwargs = {"input_ids": torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True)}
        self._choose_checkpointing(kwargs["input_ids"].numel())
        states, head = run_without_logits(self.module, kwargs)  # [records, length, hidden]
        rows = [index * states.shape[1] + record_positions for index, record_positions in enumerate(positions)]
        return states.flatten(0, 1), rows, head


def context_length(config: PreTrainedConfig, max_model_len: int | None) -> int:
    """Return `max_model_len`, which must fit the model's context, or else the length of that context."""
    model_limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    if max_model_len and max_model_len > model_limit:
        raise ConfigError(f"model.max_model_len is {max_model_len}, but the model's context is {model_limit} tokens.")
    return max_model_len or model_limit
