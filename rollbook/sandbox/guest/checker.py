"""Run a task's tests, in a sandbox that holds none of the model's code.

Rollbook sends one step of the tests at a time. While it runs, each use of the program is a message, which Rollbook
relays to `solution.py` in the other sandbox. The step's last message is its verdict.
"""

import builtins
import functools
import math

from rollbook.sandbox.guest.channel import Channel
from rollbook.sandbox.guest.values import decode, encode

TYPE_CHECKING = False  # Importing `typing` would slow down every start.
if TYPE_CHECKING:
    from typing import Any

TOLERANCE = 1e-6
# Comparisons, `in` and arithmetic are not forwarded. They would show the program the expected value and let it decide,
# as in `abs(f(x) - 0.5) < 1e-6`. So would the methods in PREDICATES, as in `f(x).startswith("a")`.
FORWARDED = ("setattr", "getitem", "setitem", "instancecheck", "bool", "len", "iter", "next", "str", "repr", "float")
PREDICATES = {"startswith", "endswith", "equals", *(name for name in dir(str) + dir(set) if name.startswith("is"))}
channel = Channel()
has_returned_objects = False  # From then on NotData may be the program's doing, as when a test slices such an object.


class NotData(BaseException):
    """A test has passed the program an object of its own. This is no Exception, so that the test does not catch it."""


class Remote:
    """Stands for one of the program's objects. It equals only itself."""

    def __init__(self, reference: int) -> None:
        vars(self)["_reference"] = reference

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return request("call", self, keywords, *arguments)

    def __getattr__(self, name: str) -> object:
        if name in PREDICATES or name.startswith("__"):  # NumPy would trust an `__array_interface__`.
            raise AttributeError(name)
        return request("getattr", self, name)


def forward(operation: str) -> None:
    setattr(Remote, f"__{operation}__", lambda *operands: request(operation, *operands))


for operation in FORWARDED:
    forward(operation)
from_reference = functools.cache(Remote)


def returned_object(reference: int) -> Remote:
    global has_returned_objects
    has_returned_objects = True
    return from_reference(reference)


def to_reference(value: object) -> int:
    if not isinstance(value, Remote):
        raise NotData(f"a test passes a {type(value).__name__} to the program, and only data can be passed")
    return vars(value)["_reference"]


def request(operation: str, *operands: object) -> "Any":
    """Have the program perform an operation, and return its result or raise its error."""
    channel.send([operation, [encode(operand, to_reference) for operand in operands]])
    answer = channel.receive()
    if "error" in answer:
        kind = getattr(builtins, answer["error"])
        ends_a_loop = kind is StopIteration and operation != "next"  # It would cut `all(map(function, cases))` short.
        raise (kind if issubclass(kind, Exception) and not ends_a_loop else RuntimeError)(answer["message"])
    if answer["result"] is None and "operands" in answer:
        # A function that returns a result may not change its arguments, or it could pass `f(x) == sorted(x)` with [].
        for operand, changed in zip(operands[1:], decode(answer["operands"], returned_object)):  # noqa: B905
            if isinstance(operand, list):
                operand[:] = changed
            elif isinstance(operand, (dict, set)):
                operand.clear()
                operand.update(changed)
    return decode(answer["result"], from_reference if operation == "look_up" else returned_object)


def equals_json(actual: "Any", expected: object) -> bool:
    """Compare a result with one that was stored as JSON, which has no tuples, and only strings as keys."""
    if isinstance(expected, list):
        is_sequence = isinstance(actual, (list, tuple))
        return is_sequence and len(actual) == len(expected) and all(map(equals_json, actual, expected))
    if isinstance(expected, dict) and isinstance(actual, dict):
        by_text = {str(key): value for key, value in actual.items()}
        has_keys = len(actual) == len(expected) and by_text.keys() == expected.keys()
        return has_keys and all(equals_json(by_text[key], value) for key, value in expected.items())
    if isinstance(expected, float) and isinstance(actual, (int, float)):
        return math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(actual == expected)


def main() -> None:
    namespace = {"__name__": "tests", "_request": request, "_equals_json": equals_json}
    for source, data in iter(channel.receive, None):
        try:
            namespace["_data"] = decode(data, from_reference)
            exec(source, namespace)
        except NotData as error:
            channel.send({"passed": False, "is_unsupported": not has_returned_objects, "error": str(error)})
        except Exception as error:
            channel.send({"passed": False, "error": f"{type(error).__name__}: {error}"})
        else:
            channel.send({"passed": True})


main()
