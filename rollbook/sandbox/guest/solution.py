"""Load a model's program, and perform the checker's operations on it. This process never sees a test.

The program can change anything here. That gains it nothing, since all that it can do is choose its answers.
"""

import operator
import sys

from rollbook.sandbox.guest.channel import Channel
from rollbook.sandbox.guest.values import decode, encode

module = sys.modules["solution"] = type(sys)("solution")  # Demos under `if __name__ == "__main__"` do not run.
objects: dict[int, object] = {}  # those that the checker refers to, by id


def look_up(name: str) -> object:
    """Return one of the program's globals, or else a method of its class `Solution`, as LeetCode's tasks have."""
    if hasattr(getattr(module, "Solution", None), name):
        return getattr(module.Solution(), name)
    return getattr(module, name)


def to_reference(value: object) -> int:
    objects[id(value)] = value
    return id(value)


OPERATIONS = {
    "look_up": look_up,
    "call": lambda function, keywords, *arguments: function(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    **{function.__name__: function for function in (bool, len, iter, next, str, repr, float)},
}


def perform(operation: str, encoded_operands: list[object]) -> dict[str, object]:
    try:
        operands = [decode(operand, objects.__getitem__) for operand in encoded_operands]
        result = OPERATIONS[operation](*operands)
        if operation == "call" and result is None:  # It may have done its work in place.
            return {"result": None, "operands": encode(operands[1:], to_reference)}
        return {"result": encode(result, to_reference)}
    except Exception as error:
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return {"error": builtin.__name__, "message": str(error)}


def main() -> None:
    channel = Channel()
    for source in channel.receive():
        exec(source, vars(module))
    channel.send("loaded")
    for operation, operands in iter(channel.receive, None):
        channel.send(perform(operation, operands))


main()
