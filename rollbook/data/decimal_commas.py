"""Numbers as spreadsheets write them where the decimal mark is a comma, which is why their CSV has semicolons."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_NUMBER = re.compile(
    r"""
    (?P<before> [-+\u2212$€£\s]* )
    (?P<whole> \d+ | [1-9]\d{0,2} (?: [.\ \u00a0\u202f'] \d{3} )+ )
    (?: , (?P<fraction> \d+ ) )?
    (?P<after> (?: [eE] [-+]? \d+ )? (?: \s* (?: [%$€£°] | [^\W\d_] ) [^,.;\d]*+ \d? )? \s* )
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class DecimalCommas:
    """Gives the answers of such a file a decimal point: `0,5` becomes `0.5`, and `1,500` becomes `1.500`."""

    dots_group_thousands: (
        bool  # Otherwise `1.500` is left as it is, since pandas and Swiss spreadsheets mean 1.5 by it.
    )

    @classmethod
    def found_in(cls, delimiter: str | None, answers: Iterable[Any]) -> "DecimalCommas | None":
        """Return None unless the file has decimal commas, given its delimiter and a sample of its answers.

        A semicolon says so. With another delimiter, `1,500` may be 1500 and `1,3` a list, so one answer has to prove
        it, as `0,5` and `1.234,5` do, and every answer with a comma has to be a number.
        """
        texts = [answer for answer in answers if isinstance(answer, str)]
        numbers = [number for text in texts if (number := _NUMBER.fullmatch(text))]
        decimals = [number for number in numbers if number["fraction"]]
        is_proven = any(number["whole"] == "0" or "." in number["whole"] for number in decimals)
        if delimiter == ";" or (delimiter and is_proven and len(decimals) == sum("," in text for text in texts)):
            return cls(bool(decimals) or any(number["whole"].count(".") > 1 for number in numbers))
        return None

    def convert(self, answer: Any) -> Any:
        """Anything other than one number, with or without a unit, is returned as it is."""
        if not isinstance(answer, str) or not (number := _NUMBER.fullmatch(answer)):
            return answer
        if not number["fraction"] and number["whole"].count(".") == 1 and not self.dots_group_thousands:
            return answer
        whole, fraction = re.sub(r"\D", "", number["whole"]), f".{number['fraction']}" if number["fraction"] else ""
        return f"{number['before']}{whole}{fraction}{number['after']}"
