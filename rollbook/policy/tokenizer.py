"""Between messages and token ids: the tokenizer, its chat template, and what ends a reply."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from rollbook.errors import ConfigError
from rollbook.media import MediaItem
from rollbook.policy.vision.processor import Processor

MAX_TEXT_CHARACTERS = 8 * 2**20  # About two million tokens. A tokenizer needs over 100 bytes for each character.
_CHUNK_CHARACTERS = 2**16

Message = Mapping[str, Any]  # its content is text, or a list of parts that each have a `type`


class ChatTokenizer:
    def __init__(
        self, tokenizer: Any, *configs: Any, chat_template: str | None = None, processor: Processor | None = None
    ) -> None:
        """`configs` are the model's config and generation config, each of which may name more EOS ids."""
        self.tokenizer, self.processor = tokenizer, processor
        self._writer = processor.inner if processor else tokenizer  # whichever owns the chat template
        self._template = chat_template if not chat_template or "{" in chat_template else _read_template(chat_template)
        self._writer.chat_template = self._template or self._writer.chat_template or tokenizer.chat_template
        named = [getattr(source, "eos_token_id", None) for source in (tokenizer, *configs)]
        self.eos_ids = {id_ for ids in named if ids is not None for id_ in (ids if isinstance(ids, list) else [ids])}
        if processor:
            processor.markers = {kind: self._as_written(kind, token) for kind, token in processor.markers.items()}

    def save(self, folder: Path) -> None:
        self._writer.save_pretrained(folder)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = (), finished: bool = False
    ) -> str:
        """The text after which the model replies, or that of a `finished` conversation.

        Without a chat template, it is the contents run together, with an EOS after each of the assistant's.
        """
        if not self._writer.chat_template:
            markers, eos = self.processor.markers if self.processor else {}, self.tokenizer.eos_token or ""
            return "".join(text_of(each, markers) + eos * (each["role"] == "assistant") for each in messages)
        replied = itertools.accumulate((each["role"] == "assistant" for each in messages), max)
        shaped = [
            {**each, "content": self._content(each, later)} for each, later in zip(messages, replied, strict=True)
        ]
        options = {"tools": list(tools) or None, "chat_template": self._template, "add_generation_prompt": not finished}
        try:
            return str(self._writer.apply_chat_template(shaped, tokenize=False, **options))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"model.chat_template is not valid Jinja: {error.message}") from error
        except TypeError as error:
            hint = " A vision-language model's template gets each content as a list of parts." * bool(self.processor)
            raise ConfigError(f"The chat template fails: {error}.{hint}") from error

    def _content(self, message: Message, later: bool) -> Any:
        """After the opening, text that spells an image's marker, as a tool's output may, is only text."""
        if not self.processor:
            return text_of(message, {})
        defuse = self.processor.escape_media_tokens if later else str
        return [
            {**part, "text": defuse(part["text"])} if part["type"] == "text" else part for part in parts_of(message)
        ]

    def check_tools(self, tools: Sequence[Mapping[str, Any]]) -> None:
        """Refuse a template that would keep the tools, or what they return, from the model."""
        turns = [("user", "1"), ("assistant", "2"), ("tool", result := "the tool's result")]
        try:
            text = self.render([{"role": role, "content": content} for role, content in turns], tools)
        except jinja2.TemplateError:
            text = ""
        if result not in text or not all(tool["function"]["name"] in text for tool in tools):
            raise ConfigError(
                "The model's chat template ignores tools or their results, so the model would never see them. "
                "Set model.chat_template to one that shows both, such as configs/tools.jinja, or tools_smolvlm.jinja."
            )

    def expand(self, text: str, media: Sequence[MediaItem]) -> str:
        """Rendered text, with what stands for each of its images and videos."""
        if media and not self.processor:
            raise ConfigError("A message holds an image or a video, but model.path names a model of text alone.")
        return self.processor.expand(text, media) if self.processor else text

    def overflow(self, text: str, limit: int) -> list[int] | None:
        """If the text is far longer than `limit` tokens, return the ids of its beginning without tokenizing the rest.

        None means that the text may fit, and that it is safe to tokenize whole.
        """
        if len(text) > MAX_TEXT_CHARACTERS:
            return self.encode(text[:_CHUNK_CHARACTERS])
        if len(text) <= max(_CHUNK_CHARACTERS, 8 * limit):
            return None
        count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            count += len(self.encode(text[start : start + _CHUNK_CHARACTERS]))
            if count > 2 * limit:  # Each cut between chunks may add a few tokens, but cannot double their number.
                return self.encode(text[:_CHUNK_CHARACTERS])
        return None

    def encode_prompt(self, text: str) -> list[int]:
        """Ids for rendered text, with one BOS if the model wants one. A chat template writes its own."""
        bos = self.tokenizer.bos_token
        bare = not self._writer.chat_template and not (bos and text.startswith(bos))
        return list(self.tokenizer.encode(_encodable(text), add_special_tokens=bare, verbose=False))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(_encodable(text), add_special_tokens=False, verbose=False))

    def encode_continuation(self, text: str) -> list[int]:
        """The ids that a text has after other text. At the start, some tokenizers would add a space to it."""
        anchor = [min(self.eos_ids)] if self.eos_ids else []
        ids = self.encode(self.decode(anchor) + text)
        return ids[1:] if anchor and ids[:1] == anchor else self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _as_written(self, kind: str, token: str) -> str:
        """A medium's token with the special ones that the template puts around it, which may be replaced with it."""
        parts = [{"type": "text", "text": "before"}, {"type": kind}, {"type": "text", "text": "after"}]
        try:
            text = self.render([{"role": "user", "content": parts}])
        except jinja2.TemplateError:  # it takes no such medium
            return token
        written = text.rpartition("before")[2].partition("after")[0].strip()
        return (
            written
            if token in written and set(self.encode(written)) <= set(self.tokenizer.added_tokens_decoder)
            else token
        )


def parts_of(message: Message) -> list[Mapping[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def text_of(message: Message, markers: Mapping[str, str]) -> str:
    """A message's content as text, with a marker for each image and video."""
    parts = parts_of(message)
    return "".join(part["text"] if part["type"] == "text" else markers.get(part["type"], "") for part in parts)


def abridge(text: str) -> str:
    """Return the beginning and the end of a text that overflowed, which is all that its record keeps."""
    if len(text) <= 2 * _CHUNK_CHARACTERS:
        return text
    omitted = len(text) - 2 * _CHUNK_CHARACTERS
    return f"{text[:_CHUNK_CHARACTERS]}\n[{omitted:,} characters omitted]\n{text[-_CHUNK_CHARACTERS:]}"


def _encodable(text: str) -> str:
    """A tokenizer refuses a lone surrogate, so it becomes a question mark. Out of memory, it aborts the process."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"a text of {len(text):,} characters is over the limit of {MAX_TEXT_CHARACTERS:,}")
    return text.encode("utf-8", "replace").decode()


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read model.chat_template: {error}") from error
