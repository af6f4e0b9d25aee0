"""Compute the logprobs of trained tokens from hidden states, with only a chunk of the logits in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rollbook.experience import Experience
from rollbook.policy.devices import to_device
from rollbook.policy.sampling import SamplingParams, entropy, token_logprobs

CHUNK_LOGITS = 2**25  # the number of logits in one chunk
KEPT_CHUNKS = 3  # Autograd keeps this many chunks for the backward pass, which recomputes the others.

Head = Callable[[torch.Tensor], torch.Tensor]  # from hidden states [rows, hidden] to logits [rows, vocab_size]


class Targets(NamedTuple):
    """The trained tokens of a micro-batch that were sampled with the same parameters."""

    sampling: SamplingParams
    positions: np.ndarray  # each token's index among all the trained tokens of the micro-batch
    rows: np.ndarray  # the row of the hidden state that predicts each token
    tokens: np.ndarray


def logits_of(model: PreTrainedModel, states: torch.Tensor) -> torch.Tensor:
    """Return the logits of a model that runs on the prefix tree, soft-capped if its config says so."""
    logits: torch.Tensor = model.get_output_embeddings()(states)
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return (logits / softcap).tanh() * softcap if softcap else logits


def run_without_logits(model: PreTrainedModel, kwargs: dict[str, Any]) -> tuple[torch.Tensor, Head]:
    """Run any model's own forward pass. Return the inputs of its head, and a function from those to its logits.

    A model may scale or cap its logits in any way. So that function calls the model again, with the decoder's result
    reused and the head's input replaced.
    """
    head = model.get_output_embeddings()
    states: list[torch.Tensor] = []
    finished: list[tuple[torch.nn.Module, object]] = []  # the submodels that have run, with their outputs

    def withhold_states(_: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        states.append(args[0])
        return args[0][:, :1]

    with head.register_forward_pre_hook(withhold_states), ExitStack() as hooks:
        for submodel in model.modules():
            if isinstance(submodel, PreTrainedModel) and head not in submodel.modules():
                hooks.enter_context(submodel.register_forward_hook(lambda *call: finished.append((call[0], call[2]))))
        model(**kwargs, use_cache=False)
    decoder, decoder_output = finished[-1]

    def logits_of_chunk(chunk: torch.Tensor) -> torch.Tensor:
        with _returning(decoder, decoder_output), head.register_forward_pre_hook(lambda *_: chunk[None]):
            logits: torch.Tensor = model(input_ids=kwargs["input_ids"][:1, :1], use_cache=False).logits[0]
        return logits

    return states[0], logits_of_chunk


@contextmanager
def _returning(module: torch.nn.Module, output: object) -> Iterator[None]:
    """Make a module return `output` without running."""
    forward = vars(module).get("forward")
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del module.forward
        if forward:
            module.forward = forward


def targets_of(records: Sequence[Experience], rows: Sequence[np.ndarray]) -> list[Targets]:
    """Group the records' trained tokens by sampling parameters. `rows[i]` are the rows that predict record i's."""
    all_rows = np.concatenate(rows)
    tokens = np.concatenate([record.tokens[record.action_mask] for record in records]).astype(np.int64)
    ranges: dict[SamplingParams, list[np.ndarray]] = defaultdict(list)
    start = 0
    for record, record_rows in zip(records, rows, strict=True):
        sampling = SamplingParams(record.temperature, record.top_p, record.top_k)
        ranges[sampling].append(np.arange(start, start + len(record_rows)))
        start += len(record_rows)
    positions = {sampling: np.concatenate(ranges[sampling]) for sampling in ranges}
    return [Targets(sampling, index, all_rows[index], tokens[index]) for sampling, index in positions.items()]


def in_token_order(scores: Sequence[torch.Tensor], positions: Sequence[np.ndarray]) -> torch.Tensor:
    """Concatenate the chunks' scores along the token axis, and sort them by their positions in the micro-batch."""
    order = to_device(np.argsort(np.concatenate(positions)), scores[0].device)
    return torch.cat(list(scores), dim=1).index_select(1, order)


def chunked_scores(
    states: torch.Tensor, head: Head, targets: Sequence[Targets], with_entropy: bool, vocab_size: int
) -> torch.Tensor:
    """Return the logprobs as [1, tokens], or [2, tokens] with the entropies. Tokens with one row share its logits."""

    def score(chunk: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
        logits = head(chunk)
        logprobs = token_logprobs(logits, rows, tokens, sampling)
        return torch.stack([logprobs, entropy(logits, sampling)[rows]]) if with_entropy else logprobs[None]

    chunk_rows = max(1, CHUNK_LOGITS // vocab_size)
    kept_chunks = 1 if with_entropy else KEPT_CHUNKS  # With the entropy, autograd keeps three times as much per chunk.
    scores: list[torch.Tensor] = []
    positions = []
    for target in targets:
        distinct_rows, rows = np.unique(target.rows, return_inverse=True)
        for index, chunk in enumerate(states[to_device(distinct_rows, states.device)].split(chunk_rows)):
            in_chunk = rows // chunk_rows == index
            rows_in_chunk = to_device(rows[in_chunk] % chunk_rows, states.device)
            args = (chunk, rows_in_chunk, to_device(target.tokens[in_chunk], states.device), target.sampling)
            scores.append(score(*args) if len(scores) < kept_chunks else checkpoint(score, *args, use_reentrant=False))
            positions.append(target.positions[in_chunk])
    return in_token_order(scores, positions)
