"""Arithmetic whose answers are too large to guess, in more wordings than the agent's prompt shows."""

import operator
import random
from collections.abc import Iterator

WORDINGS = [
    ("What is {} * {}?", operator.mul),
    ("What is {} minus {}?", operator.sub),
    ("Multiply {} by {}.", operator.mul),
    ("Add {} and {}.", operator.add),
]


def questions(count: int, first: int = 0) -> Iterator[dict[str, object]]:
    pairs = random.Random(0).sample(range(810_000), 2000)
    for number in range(first, first + count):
        wording, operation = WORDINGS[number % len(WORDINGS)]
        a, b = (100 + offset for offset in divmod(pairs[number], 900))
        yield {"prompt": wording.format(a, b), "answer": operation(a, b)}
