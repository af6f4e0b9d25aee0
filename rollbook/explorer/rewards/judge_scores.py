"""Read the score from an LLM judge's answer."""

import json
import re
from typing import Any

_THINKING = "think|thinking|thought|reasoning|seed:think"
_THINKING_BLOCK = re.compile(rf"(?is)<({_THINKING})>.*?</\1>")
# A chat template may have opened the thinking in the prompt. The last two forms end gpt-oss's analysis channel.
_THINKING_END = re.compile(rf"(?i)</(?:{_THINKING})>|\[/THINK\]|<\|channel\|>final<\|message\|>|assistantfinal")
_THINKING_START = re.compile(rf"(?im)^[ \t]*(?:<(?:{_THINKING})>|\[THINK\]|<\|channel\|>analysis)")

_NUMBER = r"\d+(?:[.,]\d+)?(?:e[-+]?\d+)?|\.\d+"
_SCALE_WORDS = {"three": "3", "four": "4", "five": "5", "ten": "10", "twenty": "20", "hundred": "100"}
_VALUE = re.compile(
    rf"""(?ix) [\s*_`"'\[$]* (?:
        (?P<missing> n/a | none | null ) \b
      | (?P<number> -?(?:{_NUMBER}) ) [*_`"'\]$]* [ ]* (?:
            (?P<range> (?: - | \u2013 | to | or ) [ ]* \d+ (?:\.\d+)? (?! [ ]* [a-z\d] ) )
          | (?P<percent> % )
          | (?: points? | stars? )? [ (,]* (?:
                \\? / | \uff0f | max (?: imum )? :? | von | sur | de
              | (?: out [ ] )? of [ ] (?: a [ ] )? (?: possible | (?: max | maximum | total ) (?: [ ] of )? )?
              | (?: on [ ] a [ ] | (?<= \( ) | (?= scale ) ) (?: scale :? [ ] (?: of [ ] | from [ ] )? )?
                [01] [ ]* (?: - | \u2013 | to )
            ) [ *]* (?P<scale> {_NUMBER} | (?: {"|".join(_SCALE_WORDS)} ) \b )
        )?
    )"""
)
_LABEL = re.compile(r"""(?i)\bscore[*_\s"']*[:=\uff1a]|<score>""")
# What stands before a label on its line: a quotation or another kind of score, and the name of a single criterion.
_NOT_THE_GRADE = re.compile(r"""(?i)(?:["'\u201c]|\b(?:max|maximum|min|minimum|possible|confidence)\.?[ -])$""")
_OVERALL = "final|overall|total|average|revised|corrected|updated|my|the"
_CRITERION = re.compile(rf"(?i)[\W\d]*(?:(?!(?:{_OVERALL}|i|so)\b)[a-z]+[ -]){{1,2}}")
_VERDICT = re.compile(rf"(?i)(?:^\W*|\b(?:{_OVERALL})\W+)$")  # A label after anything else is part of a sentence.
_JSON_OBJECT = re.compile(r'\{\s*"')


def answer_of(message: dict[str, Any]) -> str:
    """Return the text of a chat completion's message, without any thinking."""
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    text = "".join(map(_text_of, parts))
    after_thinking = _THINKING_END.split(_THINKING_BLOCK.sub("\n", text))[-1]
    return _THINKING_START.split(after_thinking)[0].strip()


def score_of(answer: str, max_score: float) -> float | None:
    """Return the score as a fraction of its scale, or None if the answer gives no single score within it."""
    answer = _json_as_lines(answer)
    overall: list[float | None] = []
    by_criterion: list[float | None] = []
    on_own_line: list[float | None] = []  # The last verdict, if it has a line to itself.
    for label in _LABEL.finditer(answer):
        before = answer[max(0, label.start() - 80) : label.start()].rpartition("\n")[2]
        if _NOT_THE_GRADE.search(before) and not re.fullmatch(r"""[\s{]*["']""", before):
            continue
        if value := _VALUE.match(answer, label.end()):
            (by_criterion if _CRITERION.fullmatch(before) else overall).append(_fraction(value, max_score))
            if _VERDICT.search(before):
                rest_of_line = answer[value.end() : value.end() + 80].partition("\n")[0]
                on_own_line = [] if re.search(r"\w", rest_of_line) else overall[-1:]
    if overall:  # A later sentence with another score may revise the verdict, or may only quote the response.
        return overall[-1] if on_own_line in ([], overall[-1:]) else None
    if len(set(by_criterion)) == 1:
        return by_criterion[0]
    value = _VALUE.fullmatch(answer.rstrip(".*`) \n"))
    return _fraction(value, max_score) if value else None


def _text_of(part: Any) -> str:
    if not isinstance(part, dict):
        return str(part)
    is_answer = part.get("type", "text") in ("text", "output_text") and not part.get("thought")
    return str(part.get("text") or "") if is_answer else ""


def _fraction(value: re.Match[str], max_score: float) -> float | None:
    if value["missing"] or value["range"]:
        return None
    score = float(value["number"].replace(",", "."))
    written = "100" if value["percent"] else (value["scale"] or str(max_score)).lower()
    scale = float(_SCALE_WORDS.get(written, written).replace(",", "."))
    return score / scale if scale and 0 <= score <= scale else None


def _json_as_lines(answer: str) -> str:
    """Rewrite each JSON object as its `Score:` line, so that no score is read from the reasons that it holds."""
    pieces, end = [], 0
    for opening in _JSON_OBJECT.finditer(answer):
        if opening.start() < end:
            continue
        try:
            fields, object_end = json.JSONDecoder(strict=False).raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            continue
        pieces += [answer[end : opening.start()], _score_line(fields)]
        end = object_end
    return "\n".join([*pieces, answer[end:]])


def _score_line(fields: dict[str, Any]) -> str:
    fields = {name.lower(): value for name, value in fields.items()}
    for name in ("final_score", "overall_score", "score"):
        if name in fields:
            scale = next(filter(None, map(fields.get, ("max_score", "out_of", "max", "scale"))), None)
            highest = re.findall(_NUMBER, str(scale))[-1:]  # A scale may be written as "1-5".
            return "/".join([f"Score: {json.dumps(fields[name])}", *highest])
    nested = [value for value in fields.values() if isinstance(value, dict)]
    return _score_line(nested[0]) if len(nested) == 1 else ""
