"""The records that the buffer benchmarks store. It needs only NumPy, so the peers' environment makes the same ones."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

GROUP_SIZE = 8
BATCH_GROUPS = 8
BATCH_RECORDS = GROUP_SIZE * BATCH_GROUPS
VOCABULARY = 49_152


class Sample(NamedTuple):
    """One record, in no system's own type."""

    task_id: str
    member: int
    prompt_length: int
    tokens: np.ndarray  # int32: the prompt and then the response
    logprobs: np.ndarray  # float32: of the response
    prompt: str
    response: str
    reward: float
    policy_version: int


Batch = list[list[Sample]]


def batches(seed: int, prompt_tokens: int = 256, response_tokens: int = 768) -> Iterator[Batch]:
    """Endless batches of groups that share a prompt. Tokens follow Zipf's law, and each is 4 bytes of text."""
    rng = np.random.default_rng(seed)
    spellings = rng.integers(ord("a"), ord("z") + 1, (VOCABULARY, 4), np.uint8)
    spellings[:, 0] = ord(" ")
    odds = 1 / np.arange(1, VOCABULARY + 1)
    urn = rng.choice(VOCABULARY, 2**20, p=odds / odds.sum()).astype(np.int32)

    def draw(count: int) -> tuple[np.ndarray, str]:
        tokens = urn[rng.integers(len(urn), size=count)]
        return tokens, spellings[tokens].tobytes().decode()

    def group(task_id: str, version: int) -> Iterator[Sample]:
        context, prompt = draw(prompt_tokens)
        for member in range(GROUP_SIZE):
            reply, response = draw(response_tokens)
            tokens, logprobs = np.concatenate([context, reply]), -rng.standard_exponential(len(reply), np.float32)
            yield Sample(task_id, member, len(context), tokens, logprobs, prompt, response, rng.random(), version)

    for number in itertools.count():
        yield [list(group(f"train:{number * BATCH_GROUPS + row}", number)) for row in range(BATCH_GROUPS)]
