"""Arithmetic tasks in ten levels, from ones that a small model often solves to ones that it never does."""

import operator
import random

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
LEVELS = [  # An operation, and the range of each of its two numbers.
    ("+", (1, 99), (0, 0)),
    ("+", (1, 99), (1, 1)),
    ("+", (1, 12), (2, 12)),
    ("*", (2, 12), (2, 12)),
    ("+", (13, 99), (13, 99)),
    ("-", (100, 999), (13, 99)),
    ("+", (1000, 9999), (1000, 9999)),
    ("*", (13, 99), (13, 99)),
    ("*", (101, 999), (13, 99)),
    ("*", (101, 999), (101, 999)),
]
EXAMPLES = [  # They show the model that a response is only a number.
    {"role": "system", "content": "Reply with the number only."},
    {"role": "user", "content": "What is 14 + 3?"},
    {"role": "assistant", "content": "17"},
    {"role": "user", "content": "What is 20 * 4?"},
    {"role": "assistant", "content": "80"},
]


def tasks(per_level, first=0):
    """Yield `per_level` tasks of each level. They are all distinct, and `first` skips that many of each level."""
    pairs = [{} for _ in LEVELS]
    for level, (_, left, right) in enumerate(LEVELS):
        rng = random.Random(level)
        while len(pairs[level]) < first + per_level:
            pairs[level][rng.randint(*left), rng.randint(*right)] = None
    for index in range(first, first + per_level):
        for level, (sign, _, _) in enumerate(LEVELS):
            left, right = list(pairs[level])[index]
            question = {"role": "user", "content": f"What is {left} {sign} {right}?"}
            yield {"messages": [*EXAMPLES, question], "answer": OPERATIONS[sign](left, right), "level": level}
