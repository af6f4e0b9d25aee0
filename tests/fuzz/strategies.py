"""Awkward texts and JSON values, and ways to damage a valid input."""

import json
import re

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# A high surrogate never comes directly before a low one, since JSON reads such a pair as one character.
ODD_CHARACTERS = [
    "\0",
    "\ud800 ",
    "\udfff",
    "\ufffd",
    "\ufeff",
    "\u2028",
    "\x85",
    "\r",
    "\n",
    "\t",
    "é",
    "😀",
    *"\"'\\",
]


def examples(share):
    """Return the settings for a test that takes this share of the profile's number of examples."""
    count = max(1, int(share * settings.default.max_examples))
    return settings(max_examples=count, suppress_health_check=list(HealthCheck))


def joined(pieces, max_size=8):
    return st.lists(st.sampled_from(pieces), max_size=max_size).map("".join)


texts = joined([*ODD_CHARACTERS, *"a1 ,;=-{}[]", "null"], max_size=5)
finite_floats = st.floats(allow_nan=False, allow_infinity=False)


def json_values(strings=texts, keys=texts):
    scalars = st.none() | st.booleans() | st.integers() | finite_floats | strings
    return st.recursive(
        scalars, lambda items: st.lists(items, max_size=3) | st.dictionaries(keys, items, max_size=3), max_leaves=5
    )


def nested_lists(depth):
    return "[" * depth + "]" * depth


def nested_objects(depth):
    return '{"a":' * depth + "1" + "}" * depth


# These are JSON's source text, because Python could not write some of them. The depths straddle the limits of
# Rollbook, of pydantic and of the interpreter.
ODD_JSON = [
    *("null", "true", "false", "0", "-1", "0.5", "2147483648", "1e308", "1e999", "NaN", "-Infinity", "9" * 400),
    *("9" * 5000, '""', '"x"', '"7"', r'"\u0000"', r'"\ud800"', "[]", "[null]", "[[]]", '["x"]', "{}", r'{"\udfff":1}'),
    *(nested(depth) for nested in (nested_lists, nested_objects) for depth in (55, 70, 300, 900, 3000)),
]
_HOLE = "\N{OBJECT REPLACEMENT CHARACTER}"


def _places(value):
    """Yield the container and the key of every value inside a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def mutated_json(draw, original):
    """Return a value's JSON text, with up to three of the values in it removed, replaced or copied from elsewhere."""
    value, random = json.loads(json.dumps(original)), draw(st.randoms(use_true_random=True))
    for _ in range(random.choice([0, 1, 1, 1, 2, 3])):
        if not (places := list(_places(value))):
            break
        (container, key), (other_container, other_key) = random.choices(places, k=2)
        change = random.choice(["remove", "copy", "add", "replace", "replace", "replace"])
        if change == "remove":
            del container[key]
        elif change == "copy":
            container[key] = json.loads(json.dumps(other_container[other_key]))
        elif change == "add" and isinstance(container, dict):
            container[random.choice([str(other_key), *ODD_CHARACTERS[:3]])] = _HOLE
        elif isinstance(container[key], str) and random.random() < 0.5:
            container[key] = random.choice(["", container[key]]) + random.choice(["", *ODD_CHARACTERS])
        else:
            container[key] = _HOLE
    return re.sub(re.escape(json.dumps(_HOLE)), lambda _: random.choice(ODD_JSON), json.dumps(value))


@st.composite
def edited(draw, original, insertions):
    """Return text or bytes in which a few stretches are cut out, repeated or replaced, or whose end is missing."""
    random = draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(original))
        end = start + random.choice([0, 0, 1, 1, 4, random.randint(0, len(original))])
        middle = random.choice([original[:0], 2 * original[start:end], *random.choices(insertions, k=3)])
        original = original[:start] + middle + original[end:]
    return original


@st.composite
def damaged(draw, blob):
    """Return other bytes than `blob`, as a failing disk or an interrupted copy would leave them."""
    start, length = draw(st.integers(0, len(blob) - 1)), draw(st.sampled_from([1, 8, 64, len(blob)]))
    stretch = blob[start : start + length]
    flipped = bytes([stretch[0] ^ 1 << draw(st.integers(0, 7))]) + stretch[1:]
    middle = draw(st.sampled_from([flipped, bytes(len(stretch)), b"\xff" * len(stretch), b"", 2 * stretch]))
    return blob[:start] + (flipped if middle == stretch else middle) + blob[start + length :]
