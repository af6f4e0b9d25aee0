"""Recognise the text that joins several guesses, as in `\\boxed{40} or \\boxed{41}`."""

import re

from rollbook.answers.statements import sentences

_FILLER = r"[\s$,;/*&(]|\\[()\[\],; \\]|\\q?quad|\\text ?\{|\}|\b[a-z](?:_\w)? ?="
_BETWEEN_GUESSES = re.compile(
    rf"(?:\n *- |{_FILLER}|and|(?:\. )?(?:or|alternatively|maybe|perhaps|possibly)|else"
    r"|(?:it )?(?:could|might|may) (?:also )?be)*+",
    re.I,
)
_PUNCTUATION = re.compile(r"(?:\\[()\[\]]|\b\d\d?[.)] |\b(?:the|final|or|and)\b|[\W_])*+", re.I)
_BARE_VALUE = r"(?:-?\d+(?:[./]\d+)?|\(?[A-J]\)?|(?i:yes|no|true|false))"
_OR_AFTER = re.compile(
    r"[\s$,(*]{0,6}(?:\\[)\]][ ,(]{0,3})?or (?:maybe |perhaps |possibly )?"
    rf"([-$\\(]*\d.*|{_BARE_VALUE}(?=[.)]*(?:\n|$)))"
)
_LIST_AFTER = re.compile(rf"\$?((?:,(?: or)? {_BARE_VALUE})+)\.?(?:\n|$)")
_LIST_BEFORE = re.compile(
    rf"(?:^|\n|: |\b(?:is|be|either) )((?:\$?{_BARE_VALUE}\$?(?:,? or|(?<=\d),) )+)(?:\$|\\\( ?)?$"
)


def joins_guesses(gap: str) -> bool:
    """Whether the text between two boxes makes them alternatives, or items of one list."""
    return bool(_BETWEEN_GUESSES.fullmatch(gap))


def is_only_punctuation(gap: str) -> bool:
    """Whether the text between two marked answers says nothing. It may number them."""
    return bool(_PUNCTUATION.fullmatch(gap))


def alternatives_before(text: str) -> list[str]:
    """The unmarked values at the end of the text that a box then continues, as in `40 or \\boxed{41}`."""
    match = _LIST_BEFORE.search(text, max(0, len(text) - 200))
    values = re.split(r",? or |, ", match[1])[:-1] if match else []
    return values if match and (len(values) > 1 or " or " in match[1]) else []  # one comma may only end a clause


def alternatives_after(text: str) -> list[str]:
    """The unmarked values that are offered beside a box, at the start of the text that follows it."""
    if match := _OR_AFTER.match(text):
        return [sentences(match[1])[0].rstrip(").")]
    match = _LIST_AFTER.match(text)
    return re.split(r",(?: or)? ", match[1])[1:] if match else []
