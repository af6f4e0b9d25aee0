"""Small programming tasks, in MBPP's layout. The model sees a description, and none of the assertions."""

import random
from collections.abc import Callable, Iterator
from typing import Any

Kind = tuple[str, str, Callable[[Any, int], object]]  # the parameter, what to return, and the reference solution
KINDS: list[Kind] = [
    ("n", "n times {k}, plus 1", lambda n, k: n * k + 1),
    ("n", "the remainder when n is divided by {k}", lambda n, k: n % k),
    ("n", "the square of n, minus {k}", lambda n, k: n * n - k),
    ("n", "the larger of n and {k}", max),
    ("n", "True if n is a multiple of {k}, and False otherwise", lambda n, k: n % k == 0),
    ("text", "the first {k} characters of text", lambda text, k: text[:k]),
    ("text", "the last {k} characters of text", lambda text, k: text[-k:]),
    ("text", "text repeated {k} times", lambda text, k: text * k),
    ("text", "the length of text, plus {k}", lambda text, k: len(text) + k),
    ("numbers", "the sum of the list numbers, plus {k}", lambda numbers, k: sum(numbers) + k),
    ("numbers", "a list of the numbers that are greater than {k}", lambda numbers, k: [n for n in numbers if n > k]),
    ("numbers", "a list of the numbers, each multiplied by {k}", lambda numbers, k: [n * k for n in numbers]),
]
NAMES = ("f", "solve", "compute", "answer", "process")


def tasks(count: int, held_out: bool = False) -> Iterator[dict[str, object]]:
    """Yield tasks of every kind in turn. The held-out ones have constants that training never uses."""
    rng = random.Random(held_out)
    for index in range(count):
        parameter, description, solution = KINDS[index % len(KINDS)]
        name, k = rng.choice(NAMES), rng.randrange(3 if held_out else 2, 20, 2)
        request = f"Write a Python function {name}({parameter}) that returns {description.format(k=k)}."
        yield {
            # The prefill opens a code block, and the config's stop string closes it.
            "prompt": [{"role": "user", "content": request}, {"role": "assistant", "content": "```python\n"}],
            "test_list": [f"assert {name}({x!r}) == {solution(x, k)!r}" for x in _inputs(parameter, k, rng)],
        }


def _inputs(parameter: str, k: int, rng: random.Random) -> list[object]:
    if parameter == "n":
        return [1, k - 1, k, k + 1, 3 * k, *rng.sample(range(100), 3)]
    if parameter == "text":
        return ["".join(rng.choices("abcdefgh", k=length)) for length in (1, k, k + 3, 30)]
    return [[k + 1, k, k - 1], *(rng.choices(range(-5, 30), k=length) for length in (1, 4, 8))]
