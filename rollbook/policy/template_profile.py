"""Find out what a chat template expects and writes, by rendering small conversations with it."""

import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import jinja2

from rollbook.policy import thinking, tool_calls
from rollbook.policy.messages import Message, Tools, parts_of
from rollbook.policy.thinking import ThinkingSyntax
from rollbook.policy.tool_calls import ToolCall, ToolSyntax

QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
_ANSWER, _REASONING = "ProbeAnswer", "ProbeReasoning"
_CALL = ToolCall("probe_tool", {"text": "7", "count": 7})
_RESULT: Message = {"role": "tool", "name": _CALL.name, "tool_call_id": "probe0000", "content": "ProbeResult"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "A text."},
        "count": {"type": "integer", "description": "A number."},
    },
    "required": ["text"],
}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "A tool.", "parameters": _PARAMETERS}}]


class CallForm(NamedTuple):
    """The form in which a template takes a message with tool calls."""

    arguments_as_json: bool = False
    empty_content: str | None = ""


class TemplateProfile(ABC):
    """The properties of one template. Each is probed when it is first needed."""

    def __init__(self, source: str, eos_texts: Collection[str], has_processor: bool) -> None:
        self._source, self._eos_texts, self._has_processor = source, eos_texts, has_processor

    @abstractmethod
    def _run(self, messages: Sequence[Message], tools: Tools, finished: bool) -> str:
        """Run the template on the messages as they are."""

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content must be a list of parts. Some vision-language models' templates lose plain text."""
        if self._has_processor:
            return True
        as_parts = {**QUESTION, "content": parts_of(QUESTION)}
        shown = [QUESTION["content"] in self._attempt([message], (), False) for message in (QUESTION, as_parts)]
        return shown == [False, True]

    @cached_property
    def thinking(self) -> ThinkingSyntax | None:
        text = self._source + self._with_reasoning
        for syntax in thinking.SYNTAXES:
            if syntax.open in text or (syntax.close in text and not syntax.headers):
                return syntax
        return None

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether the template takes a message's reasoning from a field, apart from its content."""
        return _REASONING in self._with_reasoning

    @cached_property
    def generation_prompt(self) -> str:
        """The text between a user's message and the first token that the model writes."""
        return self._render([QUESTION]).partition(QUESTION["content"])[2]

    @cached_property
    def opening(self) -> str:
        """The end of the generation prompt if it opens the thinking, and otherwise empty."""
        return thinking.opened_by(self.generation_prompt)

    @cached_property
    def closing(self) -> str:
        """The marker, if any, that the template writes between a response's content and its EOS token."""
        text = self._render([QUESTION, {"role": "assistant", "content": _ANSWER}], finished=True).partition(_ANSWER)[2]
        return min((text.partition(eos)[0] for eos in self._eos_texts if eos in text), key=len, default="").strip()

    def without_thinking_markers(self, prompt: str) -> str:
        """Return a prompt without the markers at its end that open the thinking or turn it off."""
        if not self.thinking or self.thinking.headers:
            return prompt
        opening, closing = re.escape(self.thinking.open.strip()), re.escape(self.thinking.close)
        return re.sub(rf"(?:{opening}\s*)?(?:{closing}\s*)?\Z", "", prompt)

    @cached_property
    def call_form(self) -> CallForm:
        for form in itertools.starmap(CallForm, itertools.product((False, True), ("", None))):
            if str(_CALL.name) in self._write_turn(_call_message(form)):
                return form
        return CallForm()

    @cached_property
    def written_call(self) -> str:
        """A turn with one tool call as the template writes it. It is empty if the template leaves calls out."""
        turn = self._write_turn(_call_message(self.call_form))
        return turn if str(_CALL.name) in turn else ""

    @cached_property
    def tool_syntax(self) -> ToolSyntax | None:
        """The syntax that reads back the template's call. If it writes none, the syntax that it mentions."""
        if not self.written_call:
            mentioned = (syntax for syntax in tool_calls.SYNTAXES if syntax.marker in self._source)
            return next(mentioned, tool_calls.ANY_SYNTAX)
        for syntax in tool_calls.SYNTAXES:
            if syntax.marker in self.written_call and syntax.extract(self.written_call, _TOOLS)[1] == [_CALL]:
                return syntax
        return None

    @cached_property
    def needs_parsed_calls(self) -> bool:
        """Whether a turn's calls must be in `tool_calls`. Other templates write the same if they stay in the text."""
        if not self.written_call or not self.tool_syntax:
            return False
        content = self.thinking.split(self.written_call)[1] if self.thinking else self.written_call
        # A call that stays in the text has no id for its result to refer to.
        result_without_id = {key: value for key, value in _RESULT.items() if key != "tool_call_id"}
        as_text = self._render([QUESTION, {"role": "assistant", "content": content}, result_without_id], _TOOLS)
        return as_text != self._render([QUESTION, _call_message(self.call_form), _RESULT], _TOOLS)

    @cached_property
    def quotes_results(self) -> bool:
        """Whether the template encodes a tool's result as JSON."""
        result = {**_RESULT, "content": '"ProbeResult"'}
        return r"\"ProbeResult\"" in self._render([QUESTION, _call_message(self.call_form), result], _TOOLS)

    @cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message may follow other messages. Many templates refuse one, and some leave it out."""
        first, later = ({"role": "system", "content": text} for text in ("ProbeSystem", "ProbeReminder"))
        answer = {"role": "assistant", "content": _ANSWER}
        return later["content"] in self._render([first, QUESTION, answer, later, QUESTION])

    @cached_property
    def _with_reasoning(self) -> str:
        """Two rendered turns with reasoning. Some templates show it only in a turn that calls a tool."""
        turns = [{"role": "assistant", "content": _ANSWER}, _call_message(CallForm())]
        fields = {"reasoning_content": _REASONING, "thinking": _REASONING}
        return "".join(self._render([QUESTION, {**turn, **fields}], finished=True) for turn in turns)

    def _write_turn(self, message: Message) -> str:
        """Return an assistant's turn as the template writes it, without its header and its EOS token."""
        turn = self._render([QUESTION, message], _TOOLS, finished=True).partition(QUESTION["content"])[2]
        turn = turn.removeprefix(self.without_thinking_markers(self.generation_prompt))
        for eos in self._eos_texts:
            before, name, after = turn.partition(str(_CALL.name))
            turn = before + name + after.partition(eos)[0]
        return turn

    def _render(self, messages: Sequence[Message], tools: Tools = (), finished: bool = False) -> str:
        if self.needs_parts:
            messages = [{**message, "content": parts_of(message)} for message in messages]
        return self._attempt(messages, tools, finished)

    def _attempt(self, messages: Sequence[Message], tools: Tools, finished: bool) -> str:
        if not self._source:  # A base model has no template to probe.
            return ""
        try:
            return self._run(messages, tools, finished)
        except (jinja2.TemplateError, TypeError):
            return ""


def _call_message(form: CallForm) -> Message:
    arguments = json.dumps(_CALL.arguments) if form.arguments_as_json else _CALL.arguments
    call = {"id": _RESULT["tool_call_id"], "type": "function", "function": {"name": _CALL.name, "arguments": arguments}}
    return {"role": "assistant", "content": form.empty_content, "tool_calls": [call]}
