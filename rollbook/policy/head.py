"""From hidden states to the logprobs of the trained tokens, with the logits made a chunk at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from rollbook.experience import Experience
from rollbook.policy.devices import to_device
from rollbook.policy.sampling import SamplingParams, entropy, token_logprobs

CHUNK_LOGITS = 2**25  # Logits that are made at once.
KEPT_CHUNKS = 3  # Later chunks are not kept for the backward pass, but made again.

Head = Callable[[torch.Tensor], torch.Tensor]


class Targets(NamedTuple):
    """The trained tokens of a micro-batch that were sampled with the same parameters."""

    sampling: SamplingParams
    positions: np.ndarray  # Among all the micro-batch's trained tokens.
    rows: np.ndarray  # Of the hidden state that predicts each.
    tokens: np.ndarray


def targets_of(records: Sequence[Experience], rows: Sequence[np.ndarray]) -> list[Targets]:
    all_rows = np.concatenate(rows)
    tokens = np.concatenate([record.tokens[record.action_mask] for record in records]).astype(np.int64)
    alike: dict[SamplingParams, list[np.ndarray]] = defaultdict(list)
    start = 0
    for record, record_rows in zip(records, rows, strict=True):
        sampling = SamplingParams(record.temperature, record.top_p, record.top_k)
        alike[sampling].append(np.arange(start, start := start + len(record_rows)))
    joined = {sampling: np.concatenate(positions) for sampling, positions in alike.items()}
    return [Targets(sampling, index, all_rows[index], tokens[index]) for sampling, index in joined.items()]


def in_token_order(scores: Sequence[torch.Tensor], positions: Sequence[np.ndarray]) -> torch.Tensor:
    order = to_device(np.argsort(np.concatenate(positions)), scores[0].device)
    return torch.cat(list(scores), dim=1).index_select(1, order)


def plain_scores(
    states: torch.Tensor, head: Head, targets: Sequence[Targets], with_entropy: bool, vocabulary_size: int
) -> torch.Tensor:
    """Return [1, tokens] of logprobs, or [2, tokens] with the entropies. Each distinct row's logits are made once."""

    def score(chunk: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
        logprobs = token_logprobs(logits := head(chunk), rows, tokens, sampling)
        return torch.stack([logprobs, entropy(logits, sampling)[rows]]) if with_entropy else logprobs[None]

    scores: list[torch.Tensor] = []
    positions, chunk_rows = [], max(1, CHUNK_LOGITS // vocabulary_size)
    for target in targets:
        distinct, rows = np.unique(target.rows, return_inverse=True)
        for index, chunk in enumerate(states[to_device(distinct, states.device)].split(chunk_rows)):
            inside = rows // chunk_rows == index
            rows_in_chunk = to_device(rows[inside] % chunk_rows, states.device)
            arguments = (chunk, rows_in_chunk, to_device(target.tokens[inside], states.device), target.sampling)
            is_kept = len(scores) < (1 if with_entropy else KEPT_CHUNKS)  # The entropy keeps three times as much.
            scores.append(score(*arguments) if is_kept else checkpoint(score, *arguments, use_reentrant=False))
            positions.append(target.positions[inside])
    return in_token_order(scores, positions)
