"""Read a task's answer as datasets and spreadsheets write it, and refuse one that no response could match."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Mapping

from rollbook.answers.extraction import last_marked, visible_text
from rollbook.answers.notation import MAX_ANSWER_LENGTH, WORD, bracket_depths, normalize
from rollbook.answers.quantities import is_quantity
from rollbook.answers.statements import Kind, Question, closing_value, sentences, spans, stated_value
from rollbook.answers.structure import Relation, Unordered, is_name, parse

MAX_WORDS = 40  # A prose answer may be no longer, since a response has to repeat it word for word.
MAX_NESTING = 30

_PLACEHOLDER = re.compile(
    r"[-+(\[<]?(?:nan|n ?/ ?a|n\.a|na|nat|null|nil|tbd|todo)[)\]>%]?|\\N|[\W_]*"
    # A spreadsheet's error values, which it translates: #DIV/0! and #VALUE! are #WERT! and the like elsewhere.
    r"|#[^\s!?]{2,}[!?]|#(?:n/[adb]|nv|div/0|value|ref|name|num|null|spill|error|getting_data)|Err:\d{3}",
    re.I,
)
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?")
# Besides `####`, these are what a worked solution could mark an answer with, or hide one behind.
_OTHER_MARKERS = re.compile(r"[#\\~\[答故]|<[A-Za-z/|\uff5c]|(?i:answer)")


def check_reference(answer: object) -> None:
    """Raise ValueError as `read_reference` does, but skip the work for a plain number, alone or after GSM8K's ####."""
    if isinstance(answer, (str, int, float)):
        working, _, final = str(answer).rpartition("\n#### ")
        if _PLAIN_NUMBER.fullmatch(final) and not (working and _OTHER_MARKERS.search(working)):
            return
    read_reference(answer)


def read_reference(answer: object) -> tuple[str, Kind]:
    """Return the answer in normalized notation, and its kind. Raise ValueError if no response could match it."""
    return _read(_as_text(answer))


def is_too_nested(text: str) -> bool:
    return max(bracket_depths(text)) > MAX_NESTING


def _as_text(answer: object) -> str:
    if hasattr(answer, "tolist"):  # a NumPy array or scalar
        answer = answer.tolist()
    if isinstance(answer, str) and re.match(r"\s*(?:\[\s*(?:\"|\]\s*$)|\{\s*\")", answer):
        with contextlib.suppress(ValueError):
            answer = json.loads(answer)
    elif isinstance(answer, str) and re.match(r"\s*\['", answer) and len(answer) <= MAX_ANSWER_LENGTH:
        with contextlib.suppress(ValueError, SyntaxError):
            answer = ast.literal_eval(answer.strip())  # pandas writes a list to a CSV in Python's notation
    if isinstance(answer, Mapping | bytes):
        raise ValueError(
            f"the math reward needs an answer that is text or a number, not {answer!r:.80}. "
            "tasks.answer_key names its column, or a field in it as column.field"
        )
    if isinstance(answer, list | tuple):
        items = [
            f"({_as_text(item)})" if isinstance(item, list | tuple) else _read(_as_text(item))[0] for item in answer
        ]
        return ", ".join(items)
    return "" if answer is None else str(answer)


@functools.lru_cache(4096)
def _read(text: str) -> tuple[str, Kind]:
    if not text.strip():
        raise ValueError("the math reward needs an answer, and this task has none. tasks.answer_key names its column")
    # Spreadsheets in an accounting format write a negative amount as ($47.00).
    answer = _final_part(re.sub(r"^\s*(?:\(\$|\$ *\()([\d,]+(?:\.\d+)?)\)\s*$", r"-\1", text))
    if _PLACEHOLDER.fullmatch(answer) or re.fullmatch(r"-?(?:\d+/0|\\frac\{\d+\}\{0\})", answer):
        raise ValueError(f"no response can match the answer {text!r:.80}. Give the task an answer, or remove it")
    if len(answer) > MAX_ANSWER_LENGTH or len(re.findall(WORD, answer)) > MAX_WORDS or is_too_nested(answer):
        raise ValueError(
            rf"the math reward finds no final answer in {text!r:.80}. Mark it with \boxed{{}} or ####, "
            "set tasks.answer_key to a column of short answers, or choose another explorer.reward"
        )
    if choice := re.fullmatch(r"(?:(?i:option|choice) )?\(? ?([A-J]) ?\)?|\(([A-Ja-j])\)|\(?([A-J])\) [^()]+", answer):
        return "".join(filter(None, choice.groups())).upper(), "choice"
    return answer, _kind(answer)


def _final_part(text: str) -> str:
    """Return the answer of a worked solution, or else the whole text."""
    visible, question = visible_text(text), Question()
    if re.search(r"(?:####|\\boxed\{\s*\}\$?\.?)\s*$", text):
        return ""
    if marked := last_marked(visible, question):
        whole = normalize(marked.text[: 2 * MAX_ANSWER_LENGTH])
        return whole if marked.is_box else stated_value(marked.text, question) or whole
    whole = normalize(visible[: 2 * MAX_ANSWER_LENGTH])
    if yes_or_no := re.match(r"(Yes|No)[.,] [A-Za-z]{2}", whole):
        return yes_or_no[1]
    is_sentence = re.match(WORD, whole) and len(re.findall(WORD, whole)) > 1 and visible.endswith(".")
    is_solution = len(sentences(visible)) > 1 and len(re.findall(WORD, whole)) > 8
    if is_solution or (is_sentence and len(spans(whole)) == 1) or re.search(r"\nA: [^\n]+$", visible):
        value = closing_value(visible, Question(kind="number"))
        value = (value or "").rpartition("=")[2].strip()
        return value if is_quantity(value) else whole
    return whole


def _kind(answer: str) -> Kind:
    parsed = parse(answer)
    if isinstance(parsed, Relation) and parsed.is_equation and is_name(parsed.sides[0]):
        parsed = parsed.sides[-1]
    if isinstance(parsed, str) and is_quantity(parsed):
        return "number"
    if not re.search(r"[\d\\^+=(]", answer) and re.search(rf"{WORD}|^[A-Z]{{2,}}$|[^\x00-\x7f]", answer):
        return "words"
    return "list" if isinstance(parsed, Unordered) else "expression"
