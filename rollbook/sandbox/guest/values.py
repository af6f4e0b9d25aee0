"""Copy Python values between processes as JSON. Only data is copied, so a value cannot bring its own `__eq__`."""

import collections
import sys
from collections.abc import Callable

TYPE_CHECKING = False  # Importing `typing` would slow down every start.
if TYPE_CHECKING:
    from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque, bytes, bytearray)}
_MAPPINGS = {kind.__name__: kind for kind in (collections.OrderedDict, collections.Counter, dict)}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict, type(None))}
# These classes are rebuilt from their `str`. Each has its module, and its parser unless that is the class itself.
_PARSED = {
    "complex": ("builtins", None),
    "Decimal": ("decimal", None),
    "Fraction": ("fractions", None),
    "datetime": ("datetime", "fromisoformat"),
    "date": ("datetime", "fromisoformat"),
    "time": ("datetime", "fromisoformat"),
}


def encode(value: "Any", to_reference: Callable[[object], int]) -> object:
    """Return a value as JSON. `to_reference` gives a number to any object that is not plain data."""
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 64 else ["int", hex(value)]  # Python refuses long decimal numbers.
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, [encode(item, to_reference) for item in value]]
    for name, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return [name, [encode(item, to_reference) for item in value.items()]]
    for name, (module, _) in _PARSED.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return [name, str(value)]
    if isinstance(value, type) and value in _TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    if type(value).__module__ in ("numpy", "array") and hasattr(value, "tolist"):
        return encode(value.tolist(), to_reference)
    return ["reference", to_reference(value)]


def decode(data: "Any", from_reference: Callable[[int], object]) -> "Any":
    """Rebuild a value. The data may be forged, so it can only select among the classes that are listed here."""
    if data is None or isinstance(data, (int, float, str)):
        return data
    name, content = data
    if name == "reference":
        return from_reference(content)
    if name == "int":
        return int(content, 16)
    if name == "type":
        return _TYPES[content]
    if name == "range":
        return range(*content)
    if name in _PARSED:
        module, parser = _PARSED[name]
        kind = getattr(__import__(module), name)
        return getattr(kind, parser)(content) if parser else kind(content)
    items = [decode(item, from_reference) for item in content]
    return _MAPPINGS[name](dict(items)) if name in _MAPPINGS else _COLLECTIONS[name](items)
