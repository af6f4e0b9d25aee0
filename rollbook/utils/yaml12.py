"""Read and write YAML 1.2. PyYAML implements 1.1, in which `010` is 8, `1:30` is 90 and `no` is false."""

import io
import re
from typing import Any

import yaml

FALSE_IN_1_1 = ("no", "No", "NO", "off", "Off", "OFF")  # As strings, they are true to code that expects a boolean.

_TAG = "tag:yaml.org,2002:"
_CORE_SCHEMA = {  # This is section 10.3.2 of the specification, plus the merge key, which most 1.2 readers keep.
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class Loader(yaml.SafeLoader):
    """Loads YAML 1.2 and rejects a repeated key, for which PyYAML would silently keep the last value."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012  # This drops the resolvers of YAML 1.1.

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Knows both schemas, and so quotes any string that either version would read as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote text with the Unicode line breaks of YAML 1.1, some of which PyYAML would read back as spaces."""
        return self.represent_scalar(_TAG + "str", text, '"' if re.search("[\x85\u2028\u2029]", text) else None)


for _kind, _pattern in _CORE_SCHEMA.items():
    for _class in (Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)
Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value, {"0o": 8, "0x": 16}.get(node.value[:2], 10)))
Loader.add_constructor(_TAG + "merge", lambda _, node: node.value)  # As a value, `<<` is text.
_Dumper.add_representer(str, _Dumper.represent_text)


def dump(value: object) -> str:
    """Return a document that declares YAML 1.2, and means the same to a YAML 1.1 parser."""
    return yaml.dump(value, Dumper=_Dumper, version=(1, 2), sort_keys=False, allow_unicode=True)


def looks_typed(text: str) -> bool:
    """Return whether YAML 1.1 or 1.2 reads this text, unquoted, as a boolean or a number."""
    tag = _Dumper(io.StringIO()).resolve(yaml.ScalarNode, text, (True, False))
    return tag in (_TAG + "bool", _TAG + "int", _TAG + "float")


def mistyped_option_message(option: str, text: str) -> str:
    """Return the message for an option that expects a boolean or a number, but got a string that looks like one."""
    return (
        f"its option {option} is the string '{text}', since configs are YAML 1.2. "
        "Write true or false for a boolean, and a number in plain digits."
    )
