"""Detects which columns of a dataset hold its prompts, answers and responses, and extracts them from each row."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rollbook.config.schema import DataKind, TaskSet
from rollbook.data import Row
from rollbook.data.chat_formats import ROLES, Message, answer_text, parse_flag, parse_serialized_messages, to_messages
from rollbook.data.prompt_template import fill_template, template_columns
from rollbook.errors import ConfigError, suggest
from rollbook.experience import EXPERT

_CONVERSATIONS = ("messages", "conversations", "conversation")
_ALWAYS_READ = ("system", "system_prompt", "tools", "functions", "image", "images", "video", "videos")
_RESPONSES = ("completion", "response", "output")
_ANSWERS = ("answer", "ground_truth", "final_answer", "target", "label", "reward_model.ground_truth")
# The column names that are detected for each setting, in tiers. The first tier with a match must have only one.
STANDARD_NAMES: dict[str, Sequence[Sequence[str]]] = {
    "prompt_key": [("prompt", "question", "problem", "query", "instruction", *_CONVERSATIONS), ("input",)],
    "answer_key": [_ANSWERS, ("solution",), _RESPONSES],
    "response_key": [_RESPONSES, ("solution",), _ANSWERS, ("chosen",)],
    "chosen_key": [("chosen",)],
    "rejected_key": [("rejected",)],
}
# The descriptions in MBPP, APPS and TACO do not name the function to write. These columns do.
_INTERFACES = {"test_list": "the first assertion in 'test_list'", "starter_code": "any 'starter_code'"}
_SETTINGS = {
    "rollouts": ("prompt_key", "answer_key"),
    "sft": ("prompt_key", "response_key"),
    "preference": ("prompt_key", "chosen_key", "rejected_key"),
}


class ColumnMapping:
    """Maps settings such as `prompt_key` to a dataset's columns, from the config and a sample of the rows."""

    def __init__(self, dataset_name: str, sample: Sequence[Row], purpose: DataKind, settings: TaskSet) -> None:
        self.purpose = purpose
        self._dataset_name = dataset_name
        self._config_section = "trainer.expert" if settings.name == EXPERT else "tasks"
        self._all_columns = list(dict.fromkeys(column for row in sample for column in row))
        candidates = list(dict.fromkeys([*self._all_columns, *_nested_columns(sample)]))
        if purpose == "preference" and "prompt" in map(normalize_name, self._all_columns):
            # Next to a prompt column, a conversation column is only a copy of the chosen response.
            candidates = [column for column in candidates if normalize_name(column) not in _CONVERSATIONS]
        self._template = settings.prompt_template
        self._template_columns = self._check_template(settings, candidates)
        # CSV cannot tell an empty text from a missing value.
        self._empty_cell = "" if re.search(r"\.[ct]sv(\.gz)?$", dataset_name, re.IGNORECASE) else None
        self._interface_column = self._find_interface_column(settings)
        self.columns = {key: self._find_column(key, getattr(settings, key), candidates) for key in _SETTINGS[purpose]}
        self._kto_column = self._find_kto_column(sample) if purpose == "sft" else None
        for kind in ("chosen", "rejected"):
            if purpose == "preference" and self.columns[f"{kind}_key"] is None:
                raise ConfigError(f"{dataset_name} has no {kind} column. {self._advice(f'{kind}_key')}.")

    def describe(self, row: Row) -> str:
        """Return a line for the log with the prompt type, the columns that are used and those that are not."""
        row = normalize_keys(row)
        prompt_is_chat, *is_chat = (isinstance(_cell(row, column), list | dict) for column in self.columns.values())
        if prompt_is_chat and any(is_chat):
            prompt_type = "chatpair"
        else:
            prompt_type = "messages" if prompt_is_chat or any(is_chat) else "plaintext"
        mapped = {key.removesuffix("_key"): column for key, column in self.columns.items() if column}
        if not mapped and not self._template:
            return "no prompt"
        read_columns = [*mapped.values(), *self._template_columns, self._kto_column or "", self._interface_column or ""]
        used = {*_ALWAYS_READ, *(normalize_name(column).partition(".")[0] for column in read_columns)}
        if "instruction" in used and not self._template:  # Alpaca
            used |= {"input", "history"}
        unused = ", ".join(column for column in self._all_columns if normalize_name(column) not in used)
        sources = ["prompt from prompt_template"] if self._template else []
        sources += [f"{role} in '{column}'" for role, column in mapped.items()]
        if self._interface_column:
            sources.append(f"followed by {_INTERFACES[self._interface_column]}")
        description = ", ".join([prompt_type, *sources])
        if self._kto_column:
            description += f"; rows whose '{self._kto_column}' is false are not trained"
        return f"{description}; not shown to the model: {unused:.200}" if unused else description

    def extract(self, row: Row, needs_prompt: bool) -> tuple[str | list[Message] | None, object]:
        """Return the prompt and the answer of a row whose keys are normalized. An invalid row raises ValueError.

        For `sft`, the prompt is the whole conversation and there is no answer. For `preference`, the answer is a pair:
        the chosen messages and the rejected ones. Assistant turns that must not be trained get `"weight": 0`, and
        a prefill, which the response continues, gets `"prefix": True`.
        """
        if self.purpose == "preference":
            return self._preference_pair(row)
        if self.purpose == "sft":
            messages = self._conversation(row)
            is_undesirable = parse_flag(_cell(row, self._kto_column)) is False
            return _with_zero_weights(messages) if is_undesirable else messages, None
        answer = _cell(row, self.columns["answer_key"])
        prompt_cell = self._prompt_cell(row)
        if not needs_prompt and prompt_cell is None:
            return None, answer
        prompt = self._prompt(row, prompt_cell)
        if len(prompt) > 1 and prompt[-1]["role"] == "assistant" and not self._ends_in_prefill(prompt):
            *prompt, final_response = prompt  # The model must not see the final response.
            answer = final_response if answer is None else answer
        is_text = len(prompt) == 1 and isinstance(prompt_cell, str)
        return prompt[0]["content"] if is_text else prompt, answer_text(answer)

    def _find_column(self, setting: str, configured: str | None, candidates: Sequence[str]) -> str | None:
        by_name = {normalize_name(column): column for column in candidates}
        key = f"{self._config_section}.{setting}"
        if configured is not None:
            if normalize_name(configured) not in by_name:
                hint = suggest(configured, candidates)
                raise ConfigError(f"{self._dataset_name} has no column '{configured}' ({key}). {hint}")
            return configured
        if setting == "prompt_key" and self._template:
            return None
        in_prompt = set(map(normalize_name, self._template_columns))
        is_mbpp = setting == "prompt_key" and self._interface_column == "test_list"
        for tier in [*STANDARD_NAMES[setting], *([("text",)] if is_mbpp else [])]:
            matches = [column for name, column in by_name.items() if name in tier and name not in in_prompt]
            if len(matches) > 1:
                names = " and ".join(matches)
                raise ConfigError(f"{self._dataset_name} has the columns {names}. Set {key} to the one to use.")
            if matches:
                return matches[0]
        return None

    def _check_template(self, settings: TaskSet, candidates: Sequence[str]) -> list[str]:
        """Return the columns that `prompt_template` names. Raise ConfigError unless the dataset has them all."""
        if self._template is None:
            return []
        key, columns = f"{self._config_section}.prompt_template", template_columns(self._template)
        if settings.prompt_key:
            raise ConfigError(f"Set either {key} or {self._config_section}.prompt_key, not both.")
        if not columns:
            raise ConfigError(f"{key} names no column. Put one in single braces: {', '.join(self._all_columns)}.")
        for column in columns:
            if normalize_name(column) not in map(normalize_name, candidates):
                raise ConfigError(
                    f"{self._dataset_name} has no column '{column}' ({key}). "
                    f"To keep a brace as text, write it twice. {suggest(column, candidates)}"
                )
        return columns

    def _find_interface_column(self, settings: TaskSet) -> str | None:
        """Return the column that tells the model what a coding task's tests will call, unless the prompt is set."""
        columns = set(map(normalize_name, self._all_columns))
        if self.purpose != "rollouts" or settings.prompt_key or self._template:
            return None
        if {"starter_code", "input_output"} <= columns:
            return "starter_code"
        # Other datasets have a `test_list` too, but their prompts are whole and their tests are meant to be hidden.
        return "test_list" if {"test_list", "code"} <= columns else None

    def _find_kto_column(self, sample: Sequence[Row]) -> str | None:
        """Return the column that says whether a row's response is desirable, if this is a KTO dataset."""
        rows = [normalize_keys(row) for row in sample]
        response_column = normalize_name(self.columns["response_key"] or "")
        prompt_column = self.columns["prompt_key"]
        holds_response = any(_ends_in_assistant(row, prompt_column) for row in rows)
        for column in ("kto_tag", "label"):
            labels = [row[column] for row in rows if row.get(column) is not None]
            is_target = column == response_column and not holds_response
            if not labels or is_target or column in map(normalize_name, self._template_columns):
                continue
            # Beside other columns than KTO's, the labels 0 and 1 are more likely to be classes.
            is_kto_layout = column == "kto_tag" or holds_response or response_column == "completion"
            are_booleans = all(str(label).strip().casefold() in ("true", "false") for label in labels)
            if are_booleans or (is_kto_layout and None not in map(parse_flag, labels)):
                return column
        return None

    def _prompt_cell(self, row: Row) -> object:
        if self._template is None:
            return _with_interface(_cell(row, self.columns["prompt_key"]), row, self._interface_column)
        cells = {column: _cell(row, column) for column in self._template_columns}
        cells = {column: self._empty_cell if cell is None else cell for column, cell in cells.items()}
        return fill_template(self._template, cells)

    def _ends_in_prefill(self, prompt: Sequence[Message]) -> bool:
        """Return whether a prompt's last message begins the response. In a conversation, it is the whole response."""
        last = prompt[-1]
        if len(prompt) < 2 or last["role"] != "assistant" or "tool_calls" in last:
            return False
        return normalize_name(self.columns["prompt_key"] or "") == "prompt" or last.get("prefix") is True

    def _as_context(self, prompt: list[Message]) -> list[Message]:
        """Return the prompt of a separate response. None of its turns is trained."""
        context = _with_zero_weights(prompt)
        return [*context[:-1], context[-1] | {"prefix": True}] if self._ends_in_prefill(prompt) else context

    def _advice(self, setting: str) -> str:
        return f"Set {self._config_section}.{setting} to one of: {', '.join(self._all_columns)}"

    def _prompt(self, row: Row, cell: object) -> list[Message]:
        column = self.columns["prompt_key"]
        if self._template:
            return _with_system_prompt(row, to_messages("prompt_template", cell, "user"))
        if column is None:
            raise ValueError(
                f"no column has a standard name for a prompt. {self._advice('prompt_key')}. "
                "If that is a title above the header, delete it"
            )
        history = []
        if normalize_name(column) == "instruction" and isinstance(cell, str):  # Alpaca
            cell = f"{cell}\n\n{row['input']}" if row.get("input") not in (None, "") else cell
            history = _alpaca_history(row.get("history") or [])
        return _with_system_prompt(row, history + to_messages(column, cell, "user"))

    def _conversation(self, row: Row) -> list[Message]:
        prompt_column, response_column = self.columns["prompt_key"], self.columns["response_key"]
        messages = self._prompt(row, self._prompt_cell(row))
        if messages[-1]["role"] == "assistant" and normalize_name(prompt_column or "") in _CONVERSATIONS:
            return messages
        if response_column is None or normalize_name(response_column) == self._kto_column:
            if any(message["role"] == "assistant" for message in messages):
                return messages
            raise ValueError(f"there is no response to train on. {self._advice('response_key')}")
        response = to_messages(response_column, _cell(row, response_column), "assistant")
        if response[: len(messages)] == messages:  # The response column repeats the prompt.
            response = response[len(messages) :]
        return self._as_context(messages) + response

    def _preference_pair(self, row: Row) -> tuple[list[Message], list[list[Message]]]:
        columns = (self.columns["chosen_key"] or "", self.columns["rejected_key"] or "")
        chosen, rejected = (to_messages(column, _cell(row, column), "assistant") for column in columns)
        if chosen[0]["role"] == "assistant":
            if len(self._all_columns) == 2:
                raise ValueError("a pair of texts needs a column with its prompt; or else write both as conversations")
            prompt = self._prompt(row, self._prompt_cell(row))
        else:  # Both are whole conversations, and the prompt is their common beginning.
            message_pairs = zip(chosen[:-1], rejected[:-1], strict=False)
            prompt = [message for message, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], message_pairs)]
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
            prompt = prompt and _with_system_prompt(row, prompt)
        if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise ValueError(f"'{columns[0]}' and '{columns[1]}' must be two responses to one prompt")
        return self._as_context(prompt), [chosen, rejected]


def normalize_name(column: str) -> str:
    return column.strip().casefold()


def normalize_keys(row: Row) -> Row:
    """Return the row with its column names in lower case and without surrounding spaces."""
    return {normalize_name(column): value for column, value in row.items()}


def _nested_columns(rows: Sequence[Row]) -> list[str]:
    """Return a name such as `extra_info.answer` for each field of each cell that is a dictionary."""
    cells = ((column, cell) for row in rows for column, cell in row.items() if isinstance(cell, dict))
    return [f"{column}.{field}" for column, cell in cells for field in cell]


def _cell(row: Row, column: str | None) -> object:
    """Return the value of a column, or of a nested one such as `extra_info.answer`, in a row with normalized keys."""
    if column is None:
        return None
    name = normalize_name(column)
    outer, _, inner = name.partition(".")
    if name not in row and isinstance(row.get(outer), dict):
        return normalize_keys(row[outer]).get(inner)
    return parse_serialized_messages(column, row.get(name))


def _with_interface(prompt: object, row: Row, column: str | None) -> object:
    """Append the starter code, or the first assertion, to a text prompt that does not have it yet."""
    if not (column and isinstance(prompt, str) and prompt.strip() and (interface := row.get(column))):
        return prompt
    if column == "test_list":
        interface = parse_tests(interface)
        interface = interface[0] if isinstance(interface, list) and interface else ""
    if (interface := str(interface).strip()) in prompt:
        return prompt
    request = "Your code should pass this test" if column == "test_list" else "Use this starter code"
    return f"{prompt.rstrip()}\n\n{request}:\n```python\n{interface}\n```"


def parse_tests(cell: object) -> Any:
    """Parse a cell of tests that holds JSON, or a list as pandas writes it to CSV. Other text is code."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with contextlib.suppress(ValueError):
        return json.loads(cell, parse_int=lambda digits: int(Decimal(digits)))  # `int` refuses APPS's longest numbers.
    # NumPy prints no commas between items, and Python would join such strings into one.
    with_commas = re.sub(r"""(?s)('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")(\s+(?=['"]))?""", _add_comma, cell.strip())
    try:
        return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError):
        raise ValueError(f"its tests begin like JSON, but are not valid: {cell:.60}") from None


def _add_comma(string: re.Match[str]) -> str:
    return f"{string[1]}, " if string[2] else string[1]


def _ends_in_assistant(row: Row, column: str | None) -> bool:
    try:
        cell = _cell(row, column)
    except ValueError:  # The row is reported with its line when it is made into a task.
        return False
    last = cell[-1] if isinstance(cell, list) and cell else None
    return isinstance(last, dict) and ROLES.get(str(last.get("role", last.get("from"))).lower()) == "assistant"


def _alpaca_history(history: Any) -> list[Message]:
    if not isinstance(history, list) or any(len(pair) != 2 for pair in history):
        raise ValueError("'history' must be a list of pairs of a question and its response")
    messages = []
    for question, response in history:
        messages += to_messages("history", question, "user") + to_messages("history", response, "assistant")
    return messages


def _with_system_prompt(row: Row, messages: list[Message]) -> list[Message]:
    system = row.get("system") or row.get("system_prompt")
    if not system or messages[0]["role"] == "system":
        return messages
    return to_messages("system", system, "system") + messages


def _with_zero_weights(messages: Sequence[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
