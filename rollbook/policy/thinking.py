"""The markers with which each model family encloses its reasoning, and how to split a response at them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkingSyntax:
    """`headers` matches the markers around a response's other parts, if the family writes each one as a message."""

    open: str
    close: str
    headers: str = ""

    @property
    def block(self) -> str:
        """A pattern for one block of thinking. A block that is never closed runs to the end of the text."""
        return rf"{re.escape(self.open.strip())}((?s:.*?))(?:{re.escape(self.close)}|\Z)"

    def was_opened_before(self, response: str) -> bool:
        """Return whether the response closes thinking that it did not open, so that its prompt must have."""
        before, close, _ = response.partition(self.close)
        return bool(close) and not self.headers and self.open.strip() not in before

    def split(self, response: str) -> tuple[str | None, str]:
        """Return the reasoning that the response begins with, or None if it has none, and the content after it."""
        content = self.open + response if self.was_opened_before(response) else response
        blocks = []
        while block := re.match(rf"\s*+(?:{self.headers})??\s*+{self.block}", content):
            blocks.append(re.sub(self.headers, "", block[1]).strip("\n"))
            content = content[block.end() :].lstrip("\n")
        return "\n\n".join(blocks) if blocks else None, re.sub(self.headers, "", content)


THINK_TAGS = ThinkingSyntax("<think>", "</think>")
HARMONY = ThinkingSyntax(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    r"<\|start\|>assistant|<\|channel\|>\w+(?: ?<\|constrain\|>\w+)?<\|message\|>|<\|end\|>",
)
SYNTAXES = (
    THINK_TAGS,
    ThinkingSyntax("<seed:think>", "</seed:think>"),
    ThinkingSyntax("[THINK]", "[/THINK]"),  # Mistral
    ThinkingSyntax("<|channel>thought\n", "<channel|>"),  # Gemma 4
    HARMONY,  # gpt-oss
    ThinkingSyntax(  # Muse
        " to=self<|message|>", "<|eom|>", r"<\|start\|>assistant| to=(?:user|commentary)<\|message\|>|<\|eom\|>"
    ),
    ThinkingSyntax(  # Inkling
        "<|content_thinking|>", "<|end_message|>", r"<\|(?:message_model|content_text|end_message)\|>"
    ),
)
ANY_BLOCK = "|".join(syntax.block for syntax in SYNTAXES)


def split(response: str) -> tuple[str, str]:
    """Return a response's reasoning and its content, whichever family wrote it. Unclosed thinking leaves no content."""
    for syntax in sorted(SYNTAXES, key=lambda syntax: syntax.was_opened_before(response)):
        reasoning, content = syntax.split(response)
        if reasoning is not None or (syntax.headers and re.match(syntax.headers, response)):
            return reasoning or "", content
    return "", response


def split_reasoning(response: str) -> tuple[str, str]:
    """Return what `split` does, without the whitespace around each part."""
    reasoning, content = split(response)
    return reasoning.strip(), content.strip()


def opened_by(prompt: str) -> str:
    """Return the marker, with the whitespace after it, if the prompt ends by opening the thinking. Else return ""."""
    for syntax in SYNTAXES:
        if prompt.rstrip().endswith(marker := syntax.open.strip()):
            return prompt[prompt.rindex(marker) :]
    return ""


def needs_marker(marker: str, response: str) -> bool:
    """Return whether thinking that the prompt opened with `marker` mentions it, and so seems to begin only there."""
    return (
        bool(marker)
        and not is_unclosed(marker + response)
        and not split(response)[0]
        and bool(split(marker + response)[0])
    )


def is_unclosed(response: str) -> bool:
    """Return whether a response begins to think and never stops."""
    return any(
        response.lstrip().startswith(syntax.open.strip()) and syntax.close not in response for syntax in SYNTAXES
    )
