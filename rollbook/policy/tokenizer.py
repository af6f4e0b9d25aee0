"""Convert between chat messages and token ids, with a model's tokenizer, chat template and EOS tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from rollbook.errors import ConfigError
from rollbook.media import MediaItem
from rollbook.policy.chat_template import ChatTemplate
from rollbook.policy.messages import Message, Tools
from rollbook.policy.vision.processor import MediaProcessor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TEXT_CHARACTERS = 8 * 2**20  # This is about two million tokens. A tokenizer needs over 100 bytes per character.
_CHUNK_CHARACTERS = 2**16


class ChatTokenizer:
    def __init__(
        self,
        hf_tokenizer: "PreTrainedTokenizerBase",
        *configs: object,
        chat_template: str | None = None,
        processor: MediaProcessor | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Wrap a tokenizer. `configs` are the model's config and generation config, which may name more EOS ids."""
        self.hf_tokenizer, self.processor = hf_tokenizer, processor
        self._renderer = processor.hf_processor if processor else hf_tokenizer  # the owner of the chat template
        source = chat_template if not chat_template or "{" in chat_template else _read_template(chat_template)
        self._renderer.chat_template = source or self._renderer.chat_template or hf_tokenizer.chat_template
        self.eos_ids: set[int] = set()
        for owner in (hf_tokenizer, *configs):
            if (eos := getattr(owner, "eos_token_id", None)) is not None:
                self.eos_ids.update(eos if isinstance(eos, list) else [eos])
        eos_texts = [text for eos_id in sorted(self.eos_ids) if (text := self.decode([eos_id]))]
        self.template = ChatTemplate(hf_tokenizer, processor, eos_texts, chat_template_kwargs or {}, source)
        if processor:
            processor.markers = {kind: self._full_marker(kind, token) for kind, token in processor.markers.items()}

    def save(self, folder: Path) -> None:
        self._renderer.save_pretrained(folder)

    def render(self, messages: Sequence[Message], tools: Tools = (), finished: bool = False) -> str:
        """Apply the chat template, and add the generation prompt unless the conversation is `finished`."""
        return self.template.render(messages, tools, finished)

    def render_prompt(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Return the text that the model is to continue. A last message from the assistant is left open."""
        return self.template.render_prompt(messages, tools)

    def check_tools(self, tools: Tools) -> None:
        """Raise ConfigError if the chat template would hide the tools or their results from the model."""
        self.template.check_tools(tools)

    def expand_media_tokens(self, text: str, media: Sequence[MediaItem]) -> str:
        """Return rendered text with each image or video marker replaced by that item's placeholder tokens."""
        if media and not self.processor:
            raise ConfigError(
                "A message holds an image or a video, but model.path names a text-only model, "
                "or one whose processor cannot load without torchvision."
            )
        return self.processor.expand_media_tokens(text, media) if self.processor else text

    def overflow_prefix(self, text: str, limit: int) -> list[int] | None:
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
        """Encode rendered text with exactly one BOS token if the model uses one. A chat template writes its own."""
        bos = self.hf_tokenizer.bos_token
        add_bos = not self._renderer.chat_template and not (bos and text.startswith(bos))
        return list(self.hf_tokenizer.encode(_encodable(text), add_special_tokens=add_bos, verbose=False))

    def encode(self, text: str) -> list[int]:
        return list(self.hf_tokenizer.encode(_encodable(text), add_special_tokens=False, verbose=False))

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other text. At the start of a sequence, some tokenizers would add a space to it."""
        anchor = [min(self.eos_ids)] if self.eos_ids else []
        ids = self.encode(self.decode(anchor) + text)
        return ids[1:] if anchor and ids[:1] == anchor else self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.hf_tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _full_marker(self, kind: str, token: str) -> str:
        """Return an image or video token with the special tokens that the template puts around it, if there are any."""
        parts = [{"type": "text", "text": "before"}, {"type": kind}, {"type": "text", "text": "after"}]
        try:
            text = self.render([{"role": "user", "content": parts}])
        except jinja2.TemplateError:  # The template does not accept this kind of part.
            return token
        marker = text.rpartition("before")[2].partition("after")[0].strip()
        if token in marker and set(self.encode(marker)) <= set(self.hf_tokenizer.added_tokens_decoder):
            return marker  # The processor's expansion may replace the surrounding tokens too.
        return token


def abridge(text: str) -> str:
    """Shorten a very long text to its beginning and its end, for storing in a record."""
    if len(text) <= 2 * _CHUNK_CHARACTERS:
        return text
    omitted = len(text) - 2 * _CHUNK_CHARACTERS
    return f"{text[:_CHUNK_CHARACTERS]}\n[{omitted:,} characters omitted]\n{text[-_CHUNK_CHARACTERS:]}"


def _encodable(text: str) -> str:
    """Return the text with a question mark for each lone surrogate, which a tokenizer would reject."""
    if len(text) > MAX_TEXT_CHARACTERS:  # A tokenizer that runs out of memory aborts the process.
        raise ValueError(f"a text of {len(text):,} characters is over the limit of {MAX_TEXT_CHARACTERS:,}")
    return text.encode("utf-8", "replace").decode()


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read model.chat_template: {error}") from error
