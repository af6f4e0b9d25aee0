"""Render conversations with a chat template, after putting each message into the form that the template expects.

A conversation holds each response as the model wrote it. Its reasoning and its calls are taken apart only here.
"""

import contextlib
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jinja2

from rollbook.errors import ConfigError, suggest
from rollbook.policy import thinking
from rollbook.policy.messages import Message, Part, Tools, is_only_text, parts_of, text_of
from rollbook.policy.template_profile import QUESTION, TemplateProfile
from rollbook.policy.tool_calls import ToolSyntax
from rollbook.policy.vision.processor import MediaProcessor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_RESERVED_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "tokenize",
    "tools",
}
_END_OF_PREFILL = "\ue000EndOfPrefill"


class ChatTemplate(TemplateProfile):
    """A model's chat template. `variables` is `model.chat_template_kwargs`, and `custom_source` is the user's own."""

    def __init__(
        self,
        hf_tokenizer: "PreTrainedTokenizerBase",
        processor: MediaProcessor | None,
        eos_texts: Collection[str],
        variables: Mapping[str, Any],
        custom_source: str | None = None,
    ) -> None:
        self.variables = variables
        self._custom_source = custom_source
        self._hf_tokenizer, self._processor, self._eos = hf_tokenizer, processor, hf_tokenizer.eos_token or ""
        self._renderer = processor.hf_processor if processor else hf_tokenizer
        source = self._renderer.chat_template or ""
        super().__init__("".join(source.values()) if isinstance(source, dict) else source, eos_texts, bool(processor))
        self._check_variables()

    def with_variables(self, **variables: object) -> "ChatTemplate":
        """Return the same template with some variables changed. Those that it never reads are left out."""
        changed = {name: value for name, value in {**self.variables, **variables}.items() if name in self._words}
        return ChatTemplate(self._hf_tokenizer, self._processor, self._eos_texts, changed, self._custom_source)

    def render(self, messages: Sequence[Message], tools: Tools = (), finished: bool = False) -> str:
        """Apply the template, and add the generation prompt unless the conversation is `finished`."""
        if self._source and any(map(self._is_rendered, messages[:2])):
            return self._extend_rendered(messages, tools, finished)
        try:
            return self._run(self._adapt(messages, tools) if self._source else messages, tools, finished)
        except TypeError as error:
            hint = " A vision-language model's template gets each content as a list of parts." * bool(self._processor)
            raise ConfigError(f"The chat template fails: {error}.{hint}") from error

    def render_prompt(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Return the text that the model is to continue. A last message from the assistant is left open."""
        if not is_prefill(messages):
            return self.render(messages, tools)
        prompt, prefill = self.render(messages[:-1], tools), self.inline_text(messages[-1])
        if not prefill:
            return prompt
        if not thinking.is_unclosed(prefill):
            marked = {"role": "assistant", "content": prefill + _END_OF_PREFILL}
            text, end, _ = self.render([*messages[:-1], marked], tools, finished=True).rpartition(_END_OF_PREFILL)
            if end and thinking.split_reasoning(prefill)[0] in text:  # Some templates drop all reasoning.
                return text
        return self.without_thinking_markers(prompt) + prefill

    def inline_text(self, message: Message) -> str:
        """Return an assistant message's text after its reasoning, which is left open if nothing follows it."""
        text, reasoning = text_of(message, {}), _reasoning_field(message)
        if not reasoning:
            return text
        syntax = self.thinking or thinking.THINK_TAGS
        newline = "\n" if syntax is thinking.THINK_TAGS else ""
        opened = (self.opening or syntax.open + newline) + reasoning
        return f"{opened}{newline}{syntax.close}{2 * newline}{text}" if text or message.get("tool_calls") else opened

    def check_tools(self, tools: Tools) -> None:
        """Raise ConfigError if the template would hide the tools or their results from the model."""
        names = [tool.get("function", tool)["name"] for tool in tools]
        call = {"function": {"name": "probe_tool", "arguments": {}}}
        result = {"role": "tool", "content": "ProbeResult"}
        try:
            text = self.render([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result], tools)
        except jinja2.TemplateError as error:
            problem = f"cannot show these tools and their results: {error}"
        else:
            shows_tools = all(name in text for name in names)
            if shows_tools and result["content"] in text:
                return
            problem = "does not show a tool's result" if shows_tools else "does not show the tools"
        raise ConfigError(
            f"The model's chat template {problem.rstrip('.')}. "
            "Set model.chat_template to one that does, such as configs/tools.jinja or tools_smolvlm.jinja."
        )

    def check_tool_syntax(self) -> ToolSyntax:
        """Return the template's tool-call syntax. Raise ConfigError if a call that it writes cannot be read back."""
        if self.tool_syntax:
            return self.tool_syntax
        raise ConfigError(
            f"The model's chat template writes a tool call as {self.written_call!r}, which Rollbook cannot parse. "
            "Write a workflow that parses it, or set model.chat_template to one such as configs/tools.jinja."
        )

    def _run(self, messages: Sequence[Message], tools: Tools, finished: bool) -> str:
        """Run the template. Without one, join the contents, with an EOS token after each assistant message."""
        if not self._source:
            markers = self._processor.markers if self._processor else {}
            return "".join(
                self.inline_text(message) + self._eos if message["role"] == "assistant" else text_of(message, markers)
                for message in messages
            )
        options = {"tools": list(tools) or None, "add_generation_prompt": not finished, **self.variables}
        # For a video, SmolVLM2's processor uses a built-in template unless the call itself names one.
        options["chat_template"] = self._custom_source
        try:
            return str(self._renderer.apply_chat_template(list(messages), tokenize=False, **options))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"model.chat_template is not valid Jinja: {error.message}") from error

    def _adapt(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        adapted: list[Message] = []
        unanswered: list[Mapping[str, Any]] = []
        after_prompt = False
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                is_answered = index + 1 < len(messages) and messages[index + 1]["role"] == "tool"
                message = self._adapt_response(message, tools, is_answered, index)
                unanswered, after_prompt = list(message.get("tool_calls", ())), True
            elif message["role"] == "tool":
                message = _link_result(message, unanswered)
            adapted.append({**message, "content": self._adapt_content(message, after_prompt)})
        return adapted

    def _adapt_response(self, message: Message, tools: Tools, is_answered: bool, index: int) -> Message:
        """Put an assistant message's reasoning and calls where the template looks for them."""
        if not is_only_text(message):
            return message
        text, reasoning = text_of(message, {}).removesuffix(self.closing), _reasoning_field(message)
        calls = message.get("tool_calls") or []
        marker = ""
        closes_in_call = is_answered and not reasoning and self._closes_thinking_in_call(text, tools)
        if closes_in_call:
            reasoning = ""  # Without this field, a template would split the text at the marker.
        elif self.thinking and not reasoning and self.thinking.was_opened_before(text):
            marker = self.opening or self.thinking.open
        if is_answered and not calls and self.tool_syntax and self.needs_parsed_calls:
            remainder, parsed = self.tool_syntax.extract(marker + text, tools)
            if not parsed:  # The closing marker was a stray one, which came after the calls.
                remainder, parsed = self.tool_syntax.extract(text, tools)
            calls = [{"function": {"name": call.name or "unknown", "arguments": call.arguments}} for call in parsed]
            text = remainder.rstrip()
        else:
            text = marker + text
        if reasoning and not self.reads_reasoning:
            text, reasoning = self.inline_text({**message, "content": text}), None
        elif self.thinking and self.reads_reasoning and not reasoning and not closes_in_call:
            reasoning, text = self.thinking.split(text)
        if self.thinking is thinking.HARMONY and calls and reasoning and text:  # Its template refuses to take both.
            reasoning, text = f"{reasoning}\n\n{text}", ""
        adapted = {key: value for key, value in message.items() if key not in (*_REASONING_FIELDS, "tool_calls")}
        if reasoning is not None and self.reads_reasoning:
            adapted |= {"reasoning_content": reasoning, "thinking": reasoning}
        if calls:
            adapted["tool_calls"] = [self._adapt_call(call, index, number) for number, call in enumerate(calls)]
        return adapted | {"content": text}

    def _closes_thinking_in_call(self, text: str, tools: Tools) -> bool:
        """Return whether a response without reasoning has the closing marker only in the arguments of its calls."""
        if self.opening or not (self.thinking and self.thinking.was_opened_before(text) and self.tool_syntax):
            return False
        remainder, calls = self.tool_syntax.extract(text, tools)
        return self.thinking.close not in remainder and not any(call.error for call in calls)

    def _adapt_call(self, call: Mapping[str, Any], index: int, number: int) -> Mapping[str, Any]:
        """Give a call the id that some templates demand, and arguments that will be encoded exactly once."""
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        if not self.call_form.arguments_as_json:
            arguments = _decoded(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call_id = call.get("id") or f"c{index:05}{number:03}"  # Mistral's ids are nine letters or digits.
        return {"id": call_id, "type": "function", "function": {**function, "arguments": arguments}}

    def _adapt_content(self, message: Message, after_prompt: bool) -> object:
        """Return the content as the template takes it. After the prompt, text such as `<image>` is only text."""
        if self.needs_parts:
            escape = self._processor.escape_media_tokens if self._processor and after_prompt else str
            parts: list[Part] = parts_of(message)
            return [{**part, "text": escape(part["text"])} if part["type"] == "text" else part for part in parts]
        text = text_of(message, {})
        if message["role"] == "tool" and self.quotes_results:
            return _decoded(text)
        return self.call_form.empty_content if message.get("tool_calls") and not text else text

    def _is_rendered(self, message: Message) -> bool:
        """Return whether a user's message is a whole prompt to which this template has been applied already."""
        if message["role"] != "user" or not is_only_text(message):
            return False
        text, boundary = text_of(message, {}), self._turn_boundary
        if not re.search(r"<.+>|\[.+\]", boundary) or boundary not in text:  # Any text may hold a plain `Answer:`.
            return False
        after_boundary = self.without_thinking_markers(text.rpartition(boundary)[2])
        return not after_boundary.strip() or text.startswith(self._added_tokens)

    def _extend_rendered(self, messages: Sequence[Message], tools: Tools, finished: bool) -> str:
        """Return a prompt that is already rendered as it is, followed by the later turns."""
        prompt = text_of(messages[0], {})
        if not self._is_rendered(messages[0]) or any(tool["function"]["name"] not in prompt for tool in tools):
            raise ValueError("the prompt already has the chat template applied, so nothing can be added before it")
        before, _, later = self.render([QUESTION, *messages[1:]], tools, finished).partition(QUESTION["content"])
        if (bos := self._hf_tokenizer.bos_token) and before.startswith(bos) and not prompt.startswith(bos):
            prompt = bos + prompt
        if len(messages) == 1 and not finished:
            return prompt
        return prompt.rpartition(self._turn_boundary)[0] + later.lstrip()

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._source))

    @cached_property
    def _added_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self._hf_tokenizer.get_added_vocab() if token.strip())

    @cached_property
    def _turn_boundary(self) -> str:
        return self.without_thinking_markers(self.generation_prompt).strip()

    def _check_variables(self) -> None:
        for name in self.variables.keys() & _RESERVED_VARIABLES:
            raise ConfigError(f"model.chat_template_kwargs cannot set '{name}', because Rollbook sets it.")
        for name in sorted(self.variables.keys() - self._words):
            log.warning(
                "model.chat_template_kwargs sets '%s', which the chat template never reads. %s",
                name,
                suggest(name, self._words),
            )


def is_prefill(messages: Sequence[Message]) -> bool:
    """Return whether a conversation ends with the beginning of a response, which the model is to continue."""
    return len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def _reasoning_field(message: Message) -> str | None:
    return next((message[name] for name in _REASONING_FIELDS if isinstance(message.get(name), str)), None)


def _link_result(result: Message, unanswered: list[Mapping[str, Any]]) -> Message:
    """Return a tool message with the id and the name of its call, which is removed from `unanswered`."""
    if not unanswered:
        return result
    ids = [call["id"] for call in unanswered]
    call = unanswered.pop(ids.index(result["tool_call_id"]) if result.get("tool_call_id") in ids else 0)
    return {**result, "name": result.get("name") or call["function"]["name"], "tool_call_id": call["id"]}


def _decoded(value: object) -> object:
    """Return the object or list that a text holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
