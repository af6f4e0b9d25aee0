"""Read the score from an LLM judge's answer."""

import json
import re
from typing import Any

_THINKING = "think|thinking|thought|reasoning"
_THINKING_BLOCK = re.compile(rf"(?is)<({_THINKING})>.*?</\1>")
# A chat template may have opened the thinking in the prompt. The last two forms end gpt-oss's analysis channel.
_THINKING_END = re.compile(rf"(?i)</(?:{_THINKING})>|\[/THINK\]|<\|channel\|>final<\|message\|>|assistantfinal")
_THINKING_START = re.compile(rf"(?im)^[ \t]*(?:<(?:{_THINKING})>|\[THINK\]|<\|channel\|>analysis)")

_NUMBER = r"\d+(?:[.,]\d+)?(?:e[-+]?\d+)?|\.\d+"
_VALUE = re.compile(
    rf"""(?ix) [\s*_`"'\[$]* (?:
        (?P<missing> n/a | none | null ) \b
      | (?P<number> -?(?:{_NUMBER}) ) [*_`"'\]$]* [ ]* (?:
            (?P<range> (?: - | \u2013 | to | or ) [ ]* \d+ (?:\.\d+)? (?! [ ]* [a-z\d] ) )
          | (?P<percent> % )
          | (?: points? | stars? )? [ (]* (?:
                / | (?: out [ ] )? of [ ] (?: a [ ] possible )?
              | on [ ] a [ ] (?: scale [ ] (?: of | from ) [ ] )? \d [ ]* (?: - | \u2013 | to )
            ) [ *]* (?P<scale> {_NUMBER} )
        )?
    )"""
)
_LABEL = re.compile(r"""(?i)\bscore[*_\s"']*[:=\uff1a]|<score>""")
# What stands before a label on its line: a quotation or another kind of score, and the name of a single criterion.
_NOT_THE_GRADE = re.compile(r"""(?i)(?:["'\u201c]|\b(?:max|maximum|min|minimum|possible|confidence)\.?[ -])$""")
_CRITERION = re.compile(r"(?i)[\W\d]*(?!final|overall|total|average|revised|corrected|updated|my|the)[a-z]+[ -]")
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
    for label in _LABEL.finditer(answer):
        before = answer[max(0, label.start() - 80) : label.start()].rpartition("\n")[2]
        if _NOT_THE_GRADE.search(before) and not re.fullmatch(r"""[\s{]*["']""", before):
            continue
        if value := _VALUE.match(answer, label.end()):
            (by_criterion if _CRITERION.fullmatch(before) else overall).append(_fraction(value, max_score))
    if overall:
        return overall[-1]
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
    scale = 100 if value["percent"] else float(value["scale"].replace(",", ".")) if value["scale"] else max_score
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
            scale = fields.get("max_score") or fields.get("out_of")
            return f"Score: {json.dumps(fields[name])}" + (f"/{scale}" if scale else "")
    nested = [value for value in fields.values() if isinstance(value, dict)]
    return _score_line(nested[0]) if len(nested) == 1 else ""
