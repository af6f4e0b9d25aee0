"""A causal language model as a policy: on the prefix tree where that is exact, else padded in the plain way."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from rollbook.buffer.packing import shared_prefix
from rollbook.config.sections import Model
from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.policy import distribution, probe, tree
from rollbook.policy.distribution import Sampling
from rollbook.policy.vocabulary import Vocabulary

log = logging.getLogger(__name__)

CHUNK_LOGITS = 2**25  # logits alive at once


class LanguagePolicy:
    def __init__(
        self, model: Any, vocabulary: Vocabulary, max_model_len: int | None = None, share_prefixes: bool = True
    ) -> None:
        self.module, self.vocabulary = model.eval(), vocabulary  # dropout stays off, or training would score otherwise
        self.size: int = model.get_input_embeddings().num_embeddings
        own_limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        if max_model_len and max_model_len > own_limit:
            raise ConfigError(f"model.max_model_len is {max_model_len}, but the model's context is {own_limit} tokens.")
        self.max_model_len: int = max_model_len or own_limit
        obstacle = probe.enable_tree(model) if share_prefixes else "share_prefixes is off"
        self.shares_prefixes = obstacle is None
        if obstacle:
            log.info("this model takes the plain path, without shared prefixes: %s", obstacle)

    @classmethod
    def load(cls, settings: Model, device: torch.device, share_prefixes: bool = True) -> Self:
        transformers.logging.disable_progress_bar()
        try:
            config = transformers.AutoConfig.from_pretrained(settings.path)
            sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
            model = kind.from_pretrained(settings.path, dtype=torch.float32)
            tokenizer = transformers.AutoTokenizer.from_pretrained(settings.path)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(f"Cannot load model.path '{settings.path}': {cause}") from error
        sources = (config.get_text_config(), model.generation_config)
        vocabulary = Vocabulary(tokenizer, *sources, chat_template=settings.chat_template)
        return cls(model.to(device), vocabulary, settings.max_model_len, share_prefixes)

    def save(self, folder: Path) -> None:
        self.module.save_pretrained(folder)
        self.vocabulary.tokenizer.save_pretrained(folder)

    def refusal(self, record: Experience) -> str | None:
        if not record.action_mask.any():
            return None
        if len(record.tokens) > self.max_model_len:
            return "max_model_len"
        if record.tokens.max() >= self.size:
            return "token_outside_vocabulary"
        return "first_token_on_mask" if record.action_mask[0] else None

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        contexts = [_context(record) for record in records]
        batches = [[position] for position, record in enumerate(records) if record.inputs]
        texts = [position for position, record in enumerate(records) if not record.inputs]
        texts.sort(key=lambda p: _sort_key(contexts[p]) if self.shares_prefixes else len(contexts[p]))
        batch: list[int] = []
        cost = 0
        for position in texts:
            length = len(contexts[position])
            if not self.shares_prefixes:
                cost = length * (len(batch) + 1)
            else:
                cost += length - (shared_prefix(contexts[batch[-1]], contexts[position]) if batch else 0)
            if batch and cost > budget:
                batches.append(batch)
                batch, cost = [], length
            batch.append(position)
        return [*batches, batch] if batch else batches

    def logprobs(self, records: Sequence[Experience]) -> torch.Tensor:
        if len(records) > 1 and any(record.inputs for record in records):
            return torch.cat([self.logprobs([record]) for record in records])
        before = [np.flatnonzero(record.action_mask) - 1 for record in records]  # the positions that predict them
        if self.shares_prefixes and not records[0].inputs:
            order = sorted(range(len(records)), key=lambda position: _sort_key(_context(records[position])))
            branches = tree.merge([_context(records[position]) for position in order])
            paths = dict(zip(order, branches, strict=True))
            rows = [paths[position].path[predicting] for position, predicting in enumerate(before)]
            states = tree.hidden_states(self.module, branches)
            return self._score(states, self.module.get_output_embeddings(), rows, records)
        logits, rows = self._padded(records, before)
        return self._score(logits, lambda chunk: chunk, rows, records)

    def tensors(self, inputs: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
        """A record's inputs as keyword arguments for the model."""
        return {name: torch.tensor(array, device=self.module.device) for name, array in inputs.items()}

    def _padded(self, records: Sequence[Experience], before: list[np.ndarray]) -> tuple[torch.Tensor, list[np.ndarray]]:
        """The model's own logits, and the rows of them that each record needs."""
        contexts = [record.tokens if record.inputs else _context(record) for record in records]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each).long() for each in contexts], batch_first=True)
        arguments = self.tensors(records[0].inputs)
        columns = np.arange(tokens.shape[1])
        if self.module._supports_logits_to_keep():
            columns = np.unique(np.concatenate(before))
            arguments["logits_to_keep"] = torch.from_numpy(columns).to(self.module.device)
        # Padding is on the right, where a causal model's real tokens cannot see it.
        logits = self.module(input_ids=tokens.to(self.module.device), use_cache=False, **arguments).logits
        return logits.flatten(0, 1), [row * len(columns) + np.searchsorted(columns, p) for row, p in enumerate(before)]

    def _score(
        self, states: torch.Tensor, head: Callable[..., Any], rows: list[np.ndarray], records: Sequence[Experience]
    ) -> torch.Tensor:
        """Logits are made once for each distinct row, a chunk at a time, and made again for the backward pass."""
        all_rows = np.concatenate(rows)
        tokens = np.concatenate([record.tokens[record.action_mask] for record in records]).astype(np.int64)
        alike: dict[Sampling, list[int]] = defaultdict(list)
        start = 0
        for record, own in zip(records, rows, strict=True):
            alike[Sampling(record.temperature, record.top_p, record.top_k)].extend(range(start, start + len(own)))
            start += len(own)

        def run(chunk: torch.Tensor, *arguments: Any) -> torch.Tensor:
            return distribution.score(head(chunk), *arguments)

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(states.device)

        scores, places, step = [], [], max(1, CHUNK_LOGITS // self.size)
        for sampling, listed in alike.items():
            targets = np.array(listed)
            distinct, row = np.unique(all_rows[targets], return_inverse=True)
            for index, chunk in enumerate(states[tensor(distinct)].split(step)):
                inside = row // step == index
                arguments = (chunk, tensor(row[inside] % step), tensor(tokens[targets[inside]]), sampling)
                whole = len(distinct) <= step and len(alike) == 1
                scores.append(run(*arguments) if whole else checkpoint(run, *arguments, use_reentrant=False))
                places.append(targets[inside])
        return torch.cat(scores)[tensor(np.argsort(np.concatenate(places)))]


def _context(record: Experience) -> np.ndarray:
    """The tokens that must be computed: those before the last one on the mask."""
    return record.tokens[: np.flatnonzero(record.action_mask)[-1]]


def _sort_key(tokens: np.ndarray) -> bytes:
    """Any order of the bytes puts sequences with a common prefix side by side."""
    return tokens.tobytes()
