"""Find out from a dataset's columns where its prompts, answers and replies are, and take them from a row."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.config.schema import DataKind, TaskSet
from rollbook.data.chat_formats import Message, messages_of, parsed, reply_text, tools_of
from rollbook.errors import ConfigError, suggest
from rollbook.experience import EXPERT

_CONVERSATIONS = ("messages", "conversations", "conversation")
_COMPANIONS = ("system", "system_prompt", "tools", "functions", "image", "images", "video", "videos")
_REPLIES = ("completion", "response", "output")
_ANSWERS = ("answer", "ground_truth", "final_answer", "target", "label", "reward_model.ground_truth")
# For each setting, the usual names in tiers. The first tier that has a match decides, and it must have only one.
USUAL_NAMES: dict[str, Sequence[Sequence[str]]] = {
    "prompt_key": [("prompt", "question", "problem", "query", "instruction", *_CONVERSATIONS), ("input",)],
    "answer_key": [_ANSWERS, ("solution",), _REPLIES],
    "response_key": [_REPLIES, ("solution",), _ANSWERS, ("chosen",)],
    "chosen_key": [("chosen",)],
    "rejected_key": [("rejected",)],
}
_SETTINGS = {
    "rollouts": ("prompt_key", "answer_key"),
    "sft": ("prompt_key", "response_key"),
    "preference": ("prompt_key", "chosen_key", "rejected_key"),
}


@dataclass(frozen=True)
class ColumnMapping:
    """For `rollouts`, a row gives a prompt and an answer. For `sft`, its prompt is the whole conversation. For
    `preference`, its answer is the chosen and the rejected messages. Turns that are not to be trained have weight 0."""

    purpose: DataKind
    columns: Mapping[str, str | None]  # by setting
    present: Sequence[str]
    section: str  # where the config has the settings

    @classmethod
    def find(
        cls, name: str, rows: Sequence[Mapping[str, Any]], purpose: DataKind, settings: TaskSet
    ) -> "ColumnMapping":
        present = list(dict.fromkeys(column for row in rows for column in row))
        nested = {f"{c}.{key}": None for row in rows for c, v in row.items() if isinstance(v, dict) for key in v}
        known = [c for c in (*present, *nested) if purpose != "preference" or not _is_spare(c, present)]
        section = "trainer.expert" if settings.name == EXPERT else "tasks"
        columns = {key: _column(name, known, section, key, getattr(settings, key)) for key in _SETTINGS[purpose]}
        for side in ("chosen", "rejected"):
            if purpose == "preference" and columns[f"{side}_key"] is None:
                raise ConfigError(f"{name} has no {side} column. Set tasks.{side}_key to one of: {', '.join(present)}.")
        return cls(purpose, columns, present, section)

    def describe(self, row: Mapping[str, Any]) -> str:
        """The prompt type, and the columns."""
        prompt, *replies = (
            isinstance(_value(normalize_keys(row), column), list | dict) for column in self.columns.values()
        )
        kind = "chatpair" if prompt and any(replies) else "messages" if prompt or any(replies) else "plaintext"
        named = [f"{key.removesuffix('_key')} in '{column}'" for key, column in self.columns.items() if column]
        if not named:
            return "no prompt"
        used = {*_COMPANIONS, *(_plain(column).partition(".")[0] for column in self.columns.values() if column)}
        if "instruction" in used:  # Alpaca
            used |= {"input", "history"}
        unused = ", ".join(column for column in self.present if _plain(column) not in used)
        return ", ".join([kind, *named]) + (f"; not shown to the model: {unused:.200}" if unused else "")

    def read(self, row: Mapping[str, Any], needs_prompt: bool) -> tuple[Any, Any, list[dict[str, Any]]]:
        """A folded row's prompt, answer and tools. Raises ValueError with the cause."""
        tools = tools_of(row.get("tools") or row.get("functions"))
        if self.purpose == "preference":
            return *self._pair(row), tools
        if self.purpose == "sft":
            return self._conversation(row), None, tools
        answer = _value(row, self.columns["answer_key"])
        if not needs_prompt and _value(row, self.columns["prompt_key"]) is None:
            return None, answer, tools
        prompt = self._prompt(row)
        if len(prompt) > 1 and prompt[-1]["role"] == "assistant":  # a finished conversation: withhold its last reply
            *prompt, reply = prompt
            answer = reply if answer is None else answer
        answer = reply_text(answer)
        is_text = len(prompt) == 1 and isinstance(_value(row, self.columns["prompt_key"]), str)
        return prompt[0]["content"] if is_text else prompt, answer, tools

    def _prompt(self, row: Mapping[str, Any]) -> list[Message]:
        if (column := self.columns["prompt_key"]) is None:
            raise ValueError(
                f"there is no usual prompt column. Set {self.section}.prompt_key to one of: {', '.join(self.present)}. "
                "If that is a title above the header, delete it"
            )
        value, before = _value(row, column), []
        if _plain(column) == "instruction" and isinstance(value, str):  # Alpaca
            value = f"{value}\n\n{row['input']}" if row.get("input") not in (None, "") else value
            if not isinstance(history := row.get("history") or [], list) or any(len(pair) != 2 for pair in history):
                raise ValueError("'history' must be a list of pairs of a question and its reply")
            turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*history))
            before = [message for role, text in turns for message in messages_of("history", text, role)]
        messages = before + messages_of(column, value, "user")
        return _with_system(row, messages)

    def _conversation(self, row: Mapping[str, Any]) -> list[Message]:
        messages, column = self._prompt(row), self.columns["response_key"]
        finished = messages[-1]["role"] == "assistant" and _plain(self.columns["prompt_key"] or "") in _CONVERSATIONS
        if finished or (column is None and _has_reply(messages)):
            return messages
        if column is None:
            raise ValueError(
                f"there is no reply to learn. Set {self.section}.response_key to one of: {', '.join(self.present)}"
            )
        return _untrained(messages) + _after(messages, messages_of(column, _value(row, column), "assistant"))

    def _pair(self, row: Mapping[str, Any]) -> tuple[list[Message], list[list[Message]]]:
        columns = (self.columns["chosen_key"] or "", self.columns["rejected_key"] or "")
        sides = [messages_of(column, _value(row, column), "assistant") for column in columns]
        if sides[0][0]["role"] == "assistant":
            if len(self.present) == 2:
                raise ValueError("a pair of texts needs a column with its prompt; or else write each side as messages")
            prompt = self._prompt(row)
        else:  # each side is a whole conversation, and the prompt is what they share
            in_step = zip(sides[0][:-1], sides[1][:-1], strict=False)
            prompt = [message for message, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], in_step)]
            sides = [side[len(prompt) :] for side in sides]
            prompt = prompt and _with_system(row, prompt)
        if not prompt or any(side[0]["role"] != "assistant" for side in sides):
            raise ValueError(f"'{columns[0]}' and '{columns[1]}' must be two replies to one prompt")
        return _untrained(prompt), sides


def normalize_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row, with names that differ only in letter case or outer spaces made one."""
    return {_plain(name): value for name, value in row.items()}


def _column(name: str, columns: Sequence[str], section: str, setting: str, given: str | None) -> str | None:
    by_plain = {_plain(column): column for column in columns}
    if given is not None:
        if _plain(given) not in by_plain:
            raise ConfigError(f"{name} has no column '{given}' ({section}.{setting}). {suggest(given, columns)}")
        return given
    for tier in USUAL_NAMES[setting]:
        if len(found := [column for plain, column in by_plain.items() if plain in tier]) > 1:
            raise ConfigError(
                f"{name} has the columns {' and '.join(found)}. Set {section}.{setting} to the one to use."
            )
        if found:
            return found[0]
    return None


def _is_spare(column: str, present: Sequence[str]) -> bool:
    """Beside a preference set's prompt, a conversation is only a copy of the chosen side."""
    return _plain(column) in _CONVERSATIONS and "prompt" in map(_plain, present)


def _value(row: Mapping[str, Any], column: str | None) -> Any:
    if column is None:
        return None
    plain = _plain(column)
    outer, _, inner = plain.partition(".")
    if plain not in row and isinstance(row.get(outer), dict):
        return normalize_keys(row[outer]).get(inner)
    return parsed(column, row.get(plain))


def _plain(name: str) -> str:
    return name.strip().casefold()


def _with_system(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    system = row.get("system") or row.get("system_prompt")
    if not system or messages[0]["role"] == "system":
        return messages
    return messages_of("system", system, "system") + messages


def _has_reply(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "assistant" for message in messages)


def _untrained(messages: Sequence[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _after(prompt: list[Message], reply: list[Message]) -> list[Message]:
    return reply[len(prompt) :] if reply[: len(prompt)] == prompt else reply
