"""Between text and token ids: the tokenizer, its chat template, and what ends a reply."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from rollbook.errors import ConfigError

Message = Mapping[str, Any]


class Vocabulary:
    def __init__(self, tokenizer: Any, *configs: Any, chat_template: str | None = None) -> None:
        """`configs` are the model's config and generation config, each of which may name more EOS ids."""
        self.tokenizer = tokenizer
        if chat_template is not None:
            tokenizer.chat_template = chat_template if "{" in chat_template else _read_template(Path(chat_template))
        named = [getattr(source, "eos_token_id", None) for source in (tokenizer, *configs)]
        self.eos_ids = {id_ for ids in named if ids is not None for id_ in (ids if isinstance(ids, list) else [ids])}

    def render(self, messages: Sequence[Message]) -> str:
        """The text after which the model replies. Without a chat template, that is the contents run together."""
        if not self.tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"model.chat_template is not valid Jinja: {error.message}") from error

    def encode_prompt(self, text: str) -> list[int]:
        """Ids for rendered text, with one BOS if the model wants one. A chat template writes its own."""
        bos = self.tokenizer.bos_token
        bare = not self.tokenizer.chat_template and not (bos and text.startswith(bos))
        return list(self.tokenizer.encode(text, add_special_tokens=bare, verbose=False))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read model.chat_template: {error}") from error
