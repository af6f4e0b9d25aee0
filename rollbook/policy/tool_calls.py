"""Parse the tool calls in a model's response. Every supported tool-call syntax is in this file.

`parse_response` of transformers needs a response template, which most tokenizers lack, and it raises for the whole
response if one call is malformed. A policy in training writes many such calls, and each needs an answer of its own.
"""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars.)

import ast
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollbook.experience import as_json
from rollbook.policy import thinking
from rollbook.policy.messages import Tools

# A closing marker inside a JSON string does not end the call.
_JSON_BODY = r'(?P<body>(?>"(?:[^"\\\n]|\\.)*+"|\\"|.)*?)'
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError)


@dataclass(frozen=True)
class ToolCall:
    name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # It tells the model why the call is malformed.


@dataclass(frozen=True)
class ToolSyntax:
    """A chat template that teaches this syntax writes `marker`. `read` parses what one match of `pattern` holds."""

    name: str
    marker: str
    pattern: str
    read: Callable[[re.Match[str], Tools], list[ToolCall]]
    allows_bare_json: bool = False  # The whole response may be a call, without any marker.

    def extract(self, response: str, tools: Tools = ()) -> tuple[str, list[ToolCall]]:
        """Return the response without its calls, and the calls. Text inside thinking is never a call.

        If the prompt opened the thinking, `response` must start with that marker. `tools` gives the arguments' types.
        """
        bare_calls = _bare_json_calls(response.strip()) if self.allows_bare_json else []
        if bare_calls and not any(call.error for call in bare_calls):  # Any marker is inside one of its strings.
            return "", bare_calls
        calls: list[ToolCall] = []

        def take_call(match: re.Match[str]) -> str:
            if match["body"] is None:
                return match[0]
            try:
                calls.extend(self.read(match, tools))
            except _PARSE_ERRORS as error:  # The MemoryError of Python's parser has no message.
                calls.append(ToolCall(match.groupdict().get("name"), error=str(error) or "the call is too complex"))
            return ""

        remainder = re.sub(f"{self.pattern}|{thinking.ANY_BLOCK}", take_call, response, flags=re.DOTALL)
        if not calls and self.allows_bare_json:
            content = thinking.split_reasoning(response)[1]
            if calls := _bare_json_calls(content):
                return response.rpartition(content)[0], calls
        return remainder, calls


def _call(name: str, arguments: object) -> ToolCall:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be an object with a key for each parameter")
    return ToolCall(name, as_json("arguments", arguments, depth=4))  # That is their depth in the record's `info`.


def _json_calls(text: str) -> list[ToolCall]:
    """Parse one JSON call, a list of them, or several that are separated by semicolons, as Llama 3 writes them."""
    calls: list[ToolCall] = []
    text = text.strip()
    try:
        while True:
            parsed, end = json.JSONDecoder().raw_decode(text)
            calls += map(_json_call, parsed if isinstance(parsed, list) else [parsed])
            if not (text := text[end:].lstrip("; \n")):
                return calls
    except (ValueError, RecursionError) as error:
        return [ToolCall(error=f"the call is not valid JSON: {error}")]


def _json_call(value: object) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments: object = next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return _call(value["name"], arguments)
    return ToolCall(error='write a call as {"name": "...", "arguments": {...}}')


def _bare_json_calls(content: str) -> list[ToolCall]:
    """Return the calls that make up the whole content. Any other JSON is a final answer."""
    if content.startswith("<|python_tag|>"):
        return _json_calls(content.removeprefix("<|python_tag|>"))
    calls = _json_calls(content) if re.search('"(arguments|parameters)"', content) else []
    is_attempt = re.match(r'\{\s*"name":\s*"[\w.-]+",\s*"(arguments|parameters)":\s*\{', content)
    return calls if is_attempt or not any(call.error for call in calls) else []


def _read_json(match: re.Match[str], _: Tools) -> list[ToolCall]:
    """Read a name followed by its JSON arguments, or else JSON that holds both."""
    if not (name := match.groupdict().get("name")):
        return _json_calls(match["body"])
    try:
        return [_call(name, json.loads(match["body"].strip() or "{}"))]
    except json.JSONDecodeError as error:
        raise ValueError(f"the arguments are not valid JSON: {error}") from None


def _read_qwen_xml(match: re.Match[str], tools: Tools) -> list[ToolCall]:
    usage = "write a call as <function=NAME><parameter=KEY>VALUE</parameter></function>"
    calls = []
    for function in _all_of(r"<function=([^<>\n]+)>(.*?)(?:</function>\s*(?=<function=|\Z)|\Z)", match["body"], usage):
        # The template puts one line break on each side of a value. Any other whitespace, as in code, belongs to it.
        parameter = rf"<parameter=([^<>\n]+)>\n?{_unquoted_value('<parameter=', '</parameter>')}\n?</parameter>"
        pairs = _all_of(rf"{parameter}(?=\s*(?:<parameter=|\Z))", function[2], usage)
        calls.append(_typed_call(function[1], {pair[1]: pair[2] for pair in pairs}, tools))
    return calls or [ToolCall(error=usage)]


def _read_glm(match: re.Match[str], tools: Tools) -> list[ToolCall]:
    usage = "write a call as NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    if not (name := re.match(r"\s*([\w.-]+)", match["body"])):
        raise ValueError(usage)
    argument = rf"<arg_key>([^<>]+)</arg_key>\s*<arg_value>{_unquoted_value('<arg_key>', '</arg_value>')}</arg_value>"
    pairs = _all_of(rf"{argument}(?=\s*(?:<arg_key>|\Z))", match["body"][name.end() :], usage)
    return [_typed_call(name[1], {pair[1]: pair[2] for pair in pairs}, tools)]


def _read_invoke(match: re.Match[str], tools: Tools) -> list[ToolCall]:
    parameter = r'<([^<>]{0,16}parameter) name="([^"<>]+)"(?: string="(true|false)")?>(.*?)</\1>'
    pairs = list(_all_of(parameter, match["body"], "write each argument as a parameter element with a name"))
    call = _typed_call(match["name"], {pair[2]: pair[4] for pair in pairs}, tools)
    return [_call(match["name"], call.arguments | {pair[2]: pair[4] for pair in pairs if pair[3] == "true"})]


def _read_minicpm(match: re.Match[str], tools: Tools) -> list[ToolCall]:
    parameter = r'<param name="([^"<>]+)">(?:<!\[CDATA\[(.*?)\]\]>|([^<]*))</param>'
    pairs = _all_of(parameter, match["body"], 'write each argument as <param name="KEY">VALUE</param>')
    return [_typed_call(match["name"], {pair[1]: pair[2] or pair[3] or "" for pair in pairs}, tools)]


def _read_gemma(match: re.Match[str], _: Tools) -> list[ToolCall]:
    """Read `call:name{key:value}`, which is JSON with bare keys and with a special token in place of quotes."""
    usage = 'write a call as call:NAME{KEY:<|"|>TEXT<|"|>,KEY:NUMBER}'
    if not match["name"]:
        raise ValueError(usage)
    pieces = match["body"].split('<|"|>')
    pieces[::2] = [re.sub(r'([{,])\s*+([^{}\[\],:"]++):', r'\1"\2":', piece) for piece in pieces[::2]]
    pieces[1::2] = [json.dumps(piece, ensure_ascii=False) for piece in pieces[1::2]]
    try:
        arguments = _literal("".join(pieces))
    except _PARSE_ERRORS:
        raise ValueError(usage) from None
    return [_call(match["name"], arguments)]


def _read_python(match: re.Match[str], _: Tools) -> list[ToolCall]:
    """Read calls in Python's syntax, in a list or one to a line. Nothing is evaluated."""
    usage = "write a call as NAME(KEY=VALUE), with literal values"
    calls = []
    for statement in ast.parse(match["body"].strip()).body:
        expression = statement.value if isinstance(statement, ast.Expr) else None
        for node in expression.elts if isinstance(expression, ast.List) else [expression]:
            if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
                raise ValueError(usage)
            calls.append(_call(ast.unparse(node.func), {item.arg: _value_of(item.value) for item in node.keywords}))
    return calls or [ToolCall(error=usage)]


def _unquoted_value(opening: str, closing: str) -> str:
    """Return a pattern for a value that may mention either tag of an argument, but never runs into the next one."""
    return rf"((?:(?!{closing}|\n{opening}).)*?|(?:(?!{opening}).)*?)"


def _tagged_xml(opening: str, closing: str) -> str:
    """Return a pattern for a call that no tag inside a whole argument can end. The last may lack its closing tag."""
    argument = rf"{opening}(?:(?!{opening}).)*?{closing}"
    return rf"<tool_call>(?P<body>(?>{argument}|.)*?)(?:</tool_call>|\Z)"


def _all_of(pattern: str, text: str, usage: str) -> Iterator[re.Match[str]]:
    """Yield consecutive matches. Any other text is an error, so that a broken argument never becomes its default."""
    element, position = re.compile(rf"\s*{pattern}", re.DOTALL), 0
    while match := element.match(text, position):
        yield match
        position = match.end()
    if text[position:].strip():
        raise ValueError(usage)


def _typed_call(name: str, texts: Mapping[str, str], tools: Tools) -> ToolCall:
    """Build a call from unquoted values. Only the tool's schema can tell the text `7` from the number."""
    functions = (tool.get("function", tool) for tool in tools)
    parameters = next((function.get("parameters") for function in functions if function["name"] == name), None)
    arguments: dict[str, object] = dict(texts)
    for key, text in texts.items():
        if not _is_text(text, list(_subschemas(parameters, key))):
            try:
                arguments[key] = as_json(key, _literal(text), depth=5)
            except _PARSE_ERRORS:
                continue  # It stays text, and the tool's validation tells the model which type it needs.
    return _call(name, arguments)


def _is_text(text: str, schemas: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the schemas of a parameter make an unquoted value a string."""
    types = [kind for schema in schemas for kind in _listed(schema, "type")]
    if "null" in types and text in ("null", "None"):
        return False
    return "string" in types or any(text in _listed(schema, "enum", "const") for schema in schemas)


def _subschemas(parameters: object, key: str) -> Iterator[Mapping[str, Any]]:
    """Yield a parameter's schema, and those that it combines or refers to. A client may send any JSON as a schema."""
    pending, seen = [_at_path(parameters, ["properties", key])], set()
    while pending:
        if isinstance(schema := pending.pop(), Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += _listed(schema, "anyOf", "oneOf", "allOf")
            if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
                pending.append(_at_path(parameters, reference.split("/")[1:]))


def _at_path(schema: object, keys: Sequence[str]) -> object:
    return functools.reduce(lambda value, key: value.get(key) if isinstance(value, Mapping) else None, keys, schema)


def _listed(schema: Mapping[str, Any], *keywords: str) -> list[object]:
    """Return the values of some keywords in a schema, each of which may hold one value or a list."""
    values = (schema[keyword] for keyword in keywords if keyword in schema)
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def _literal(text: str) -> object:
    """Parse a value in JSON's syntax or in Python's. Templates write both, and mix them."""
    try:
        return json.loads(text)
    except ValueError:
        return _value_of(ast.parse(text.strip(), mode="eval").body)


def _value_of(node: ast.expr) -> object:
    if isinstance(node, ast.Name) and node.id in _JSON_CONSTANTS:
        return _JSON_CONSTANTS[node.id]
    if isinstance(node, ast.List):
        return [_value_of(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return {key and _value_of(key): _value_of(value) for key, value in zip(node.keys, node.values, strict=True)}
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node):.80} is not a literal value") from None


_TAGGED_JSON = rf"<tool_call>{_JSON_BODY}(?:</tool_call>|\Z)"
SYNTAXES = (  # A template's syntax is the first that fits, so the more specific markers come first.
    ToolSyntax("Qwen XML", "<function=", _tagged_xml("<parameter=", "</parameter>"), _read_qwen_xml),
    ToolSyntax("GLM", "<arg_key>", _tagged_xml("<arg_key>", "</arg_value>"), _read_glm),
    ToolSyntax("JSON in tags", "<tool_call>", _TAGGED_JSON, _read_json, allows_bare_json=True),
    ToolSyntax(
        "Mistral",
        "[TOOL_CALLS]",
        rf"\[TOOL_CALLS\]\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?)?{_JSON_BODY}(?=\[TOOL_CALLS\]|\Z)",
        _read_json,
    ),
    ToolSyntax(
        "Gemma",
        "<|tool_call>",
        r"<\|tool_call>(?:call:(?P<name>[\w.-]+))?(?P<body>.*?)(?:<tool_call\|>|\Z)",
        _read_gemma,
    ),
    ToolSyntax(
        "Harmony",
        "to=functions.",
        r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[\w.-]+)[\w <|>]{0,80}?"
        rf"<\|message\|>{_JSON_BODY}(?:<\|call\|>|<\|end\|>|\Z)",
        _read_json,
    ),
    ToolSyntax(
        "invoke XML",
        "invoke name=",
        r'(?: to=[\w.-]+<\|message\|>)?(?:<[^<>]{0,24}calls>\s*)?<[^<>]{0,16}invoke name="(?P<name>[^"<>]+)">'
        r"(?P<body>.*?)(?:</[^<>]{0,16}invoke>\s*(?:</[^<>]{0,24}calls>)?|\Z)",
        _read_invoke,
    ),
    ToolSyntax(
        "MiniCPM XML",
        "<function name=",
        r'<function name="(?P<name>[^"<>]+)">'
        r"(?P<body>(?><!\[CDATA\[(?:(?!<!\[CDATA\[).)*?\]\]>|.)*?)(?:</function>|\Z)",
        _read_minicpm,
    ),
    ToolSyntax(
        "DeepSeek",
        "<｜tool▁call▁begin｜>",
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?(?P<name>[\w.-]+)"
        r"(?:<｜tool▁sep｜>|\s*```json)?(?P<body>.*?)(?:(?:```)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?|\Z)",
        _read_json,
    ),
    ToolSyntax(
        "Inkling",
        "<|content_invoke_tool_json|>",
        rf"[\w.-]{{0,64}}<\|content_invoke_tool_json\|>{_JSON_BODY}(?:<\|end_message\|>|\Z)",
        _read_json,
    ),
    ToolSyntax(
        "LFM Python",
        "<|tool_call_start|>",
        r"<\|tool_call_start\|>(?P<body>.*?)(?:<\|tool_call_end\|>|\Z)",
        _read_python,
    ),
    ToolSyntax(
        "OLMo Python", "<function_calls>", r"<function_calls>(?P<body>.*?)(?:</function_calls>|\Z)", _read_python
    ),
    ToolSyntax("Llama JSON", '{"name":', _TAGGED_JSON, _read_json, allows_bare_json=True),
)


class _AnySyntax(ToolSyntax):
    """Accepts a call in any of the syntaxes, for a template that does not say which one its model has learned."""

    def extract(self, response: str, tools: Tools = ()) -> tuple[str, list[ToolCall]]:
        readings = [syntax.extract(response, tools) for syntax in SYNTAXES]
        well_formed = (reading for reading in readings if any(not call.error for call in reading[1]))
        return next(well_formed, None) or super().extract(response, tools)


ANY_SYNTAX = _AnySyntax("any", "", _TAGGED_JSON, _read_json, allows_bare_json=True)
