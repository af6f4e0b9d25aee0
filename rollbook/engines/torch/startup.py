"""Choose the fastest way to decode that works on this GPU and agrees with the unmodified transformers model."""

import functools
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rollbook.engines.base import Request, SequenceState
from rollbook.engines.torch import bursts
from rollbook.engines.torch.runner import ModelRunner
from rollbook.engines.torch.scheduler import Limits, Scheduler
from rollbook.engines.torch.sequence import Sequence
from rollbook.policy import parity
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cuda import checks
from rollbook.policy.sampling import SamplingParams

log = logging.getLogger(__name__)

# Each value says whether to use CUDA graphs, and whether to compile the layers. The fastest comes first.
CANDIDATES = {
    "CUDA graphs and compiled layers": (True, True),
    "CUDA graphs": (True, False),
    "paged attention without CUDA graphs": (False, False),
}
PROMPT_LENGTHS = (3, 70, 70, 200)  # Shorter and longer than the kernel's tile of keys. Each is sampled twice.


def choose_burst_decoder(
    policy: LanguagePolicy, max_batch: int, samplings: Collection[SamplingParams]
) -> bursts.BurstDecoder | None:
    """Return the first candidate that passes its checks with all of `samplings`, or None if every candidate fails."""
    checks.ScoringCheck(policy, with_gradients=False).choose_attention()  # Prefill relies on it.
    if policy.path.paging_obstacle:
        log.info("Decoding uses neither paged attention nor CUDA graphs, because %s.", policy.path.paging_obstacle)
        return None
    for name, (use_graphs, use_compiler) in CANDIDATES.items() if policy.shares_prefixes else ():
        decoder = bursts.BurstDecoder(policy, max_batch, use_graphs, use_compiler)
        if checks.run_check(f"Decoding with {name}", functools.partial(_check, policy, decoder, max_batch, samplings)):
            log.info("Decoding uses %s.", name)
            return decoder
    log.warning("Decoding takes the plain path, one token at a time, which is several times slower.")
    return None


def _check(
    policy: LanguagePolicy, decoder: bursts.BurstDecoder, max_batch: int, samplings: Collection[SamplingParams]
) -> None:
    if decoder.uses_graphs:
        _check_capturable(policy, samplings)
    for sampling in samplings:  # The largest batch comes first, and sizes the memory that the graphs share.
        decoder.prepare(max_batch, sampling)
        if not decoder.check_sampler(bursts.padded_size(max_batch), sampling):
            raise parity.ParityError("its compiled sampler draws other tokens than the plain one")
    # The attention kernel splits its work by the batch's size, so the largest and the smallest are both checked.
    for rows in dict.fromkeys((bursts.padded_size(max_batch), bursts.padded_size(1))):
        decoder.min_rows = rows
        _check_against_plain_model(policy, decoder, max_batch)


def _check_capturable(policy: LanguagePolicy, samplings: Collection[SamplingParams]) -> None:
    """Raise if the model synchronizes with the GPU, as some MoE routers do. That would break a capture midway."""
    decoder = bursts.BurstDecoder(policy, 1, use_graphs=False, use_compiler=False)
    for sampling in samplings:
        run_pass = decoder.prepare(1, sampling)
        with torch.inference_mode(), _forbid_device_sync(policy.module.device):
            run_pass()


@contextmanager
def _forbid_device_sync(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _check_against_plain_model(policy: LanguagePolicy, decoder: bursts.BurstDecoder, max_batch: int) -> None:
    """Sample more than a burst of tokens as a run would, and have the model's own forward pass score them."""
    scheduler = Scheduler(Limits(max_batch, cache_tokens=2048), bursts.STEPS)
    runner, sequences = ModelRunner(policy, decoder), _trial_sequences(policy)
    scheduler.waiting.extend(sequences)
    while batch := scheduler.schedule():
        scheduler.commit(batch, runner.run(batch), version=0)
    responses = [sequence.response for sequence in sequences]
    counts = [len(response.tokens) for response in responses]
    expected = parity.ReferenceLogprobs(policy.module, [sequence.tokens for sequence in sequences], counts)
    expected.check(torch.tensor(np.concatenate([response.logprobs for response in responses])))


def _trial_sequences(policy: LanguagePolicy) -> list[Sequence]:
    sequences = []
    for number, length in enumerate(PROMPT_LENGTHS * 2):
        prompt = policy.random_tokens(min(length, max(1, policy.max_model_len // 2)), number % len(PROMPT_LENGTHS))
        request = Request(tokens=prompt.tolist(), max_tokens=bursts.STEPS + 2 + number, seed=number)
        sequences.append(Sequence(SequenceState(request, policy, policy.vocab_size), policy))
    return sequences
