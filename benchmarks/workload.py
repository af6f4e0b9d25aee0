"""The records that the buffer benchmarks store. This module needs only NumPy, so the baselines can import it too."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

GROUP_SIZE = 8
BATCH_GROUPS = 8
BATCH_RECORDS = GROUP_SIZE * BATCH_GROUPS
VOCAB_SIZE = 49_152


class Sample(NamedTuple):
    """One record, in a form that belongs to none of the systems."""

    task_id: str
    member: int
    prompt_length: int
    tokens: np.ndarray  # int32: the prompt and then the response
    logprobs: np.ndarray  # float32: the response's logprobs
    prompt: str
    response: str
    reward: float
    policy_version: int


Batch = list[list[Sample]]


def batches(seed: int, prompt_tokens: int = 256, response_tokens: int = 768) -> Iterator[Batch]:
    """Yield endless batches of groups that share a prompt. Tokens follow Zipf's law, and each is 4 bytes of text."""
    rng = np.random.default_rng(seed)
    spellings = rng.integers(ord("a"), ord("z") + 1, (VOCAB_SIZE, 4), np.uint8)
    spellings[:, 0] = ord(" ")
    weights = 1 / np.arange(1, VOCAB_SIZE + 1)
    token_pool = rng.choice(VOCAB_SIZE, 2**20, p=weights / weights.sum()).astype(np.int32)

    def draw(count: int) -> tuple[np.ndarray, str]:
        tokens = token_pool[rng.integers(len(token_pool), size=count)]
        return tokens, spellings[tokens].tobytes().decode()

    def group(task_id: str, version: int) -> Iterator[Sample]:
        context, prompt = draw(prompt_tokens)
        for member in range(GROUP_SIZE):
            sampled, response = draw(response_tokens)
            tokens, logprobs = np.concatenate([context, sampled]), -rng.standard_exponential(len(sampled), np.float32)
            yield Sample(task_id, member, len(context), tokens, logprobs, prompt, response, rng.random(), version)

    for number in itertools.count():
        yield [list(group(f"train:{number * BATCH_GROUPS + row}", number)) for row in range(BATCH_GROUPS)]
