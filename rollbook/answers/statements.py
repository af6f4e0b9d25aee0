"""Read the value that a sentence asserts, such as 21 in "The sum of 3 and 18 is 21."

Where a sentence holds several values, the choice never depends on which of them is right.
"""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from rollbook.answers.notation import MAX_ANSWER_LENGTH, WORD, compact, has_words, normalize, split_outside_brackets
from rollbook.answers.quantities import KNOWN_UNIT, SPELLED_NUMBER, is_quantity, read_number, split_unit

Kind = Literal["number", "expression", "list", "choice", "words"]

MAX_CLOSING_SENTENCES = 6  # how far from the end a closing statement may stand
MAX_PROMPT_LENGTH = 4000  # characters at the end of the prompt, in which a repeated question is looked for

_SENTENCE_END = re.compile(
    r"(?:(?<=[.?\u3002])(?<!\b[ap]\.m\.)(?<!\bsq\.)(?<!\b[MD][rs]\.)(?<!\bMrs\.)(?<!\\right\.)"
    r"|(?<=[a-z]{2}!)) +(?=\S)|\n|(?<=\u3002)"
)
_ASSERTS = (
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|gets?|gives?|makes?|total of|totals?|results? in"
    r"|(?:round(?:s|ed)?(?: up| down)?|simplifies|evaluates|comes) to)|it's|that's|[:是为])"
)
_HEDGES = (
    r"(?: (?:about|approximately|roughly|exactly|just|simply|therefore|thus|then|also|indeed|actually|still|only))*"
)
_AFTER_ASSERTION = re.compile(rf"{_ASSERTS}{_HEDGES}[ :,]*$", re.I)
_AFTER_PREPOSITION = re.compile(r"\b(?:after|in|for|per|over|within|on|of|with|at|by|from|all|every|each|the) $", re.I)
_DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|cannot|never|than|neither|nor|between|instead of|step|part|case)|n't|不是)(?: be| equal(?: to)?)? *$"
    r"|\b(?:whether|not sure|(?:don't|do not) (?:know|think|believe)"
    r"|(?:can't|cannot) (?:say|tell))\b[^,]*$"
    r"|\b(?:if|suppose|assume) (?:that )?(?:the answer|it) (?:is|was|were) $",
    re.I,
)
_DENIED_AFTER = re.compile(r"\W*(?:is|was|would be|seems)(?: not|n't| wrong| incorrect| false)", re.I)
_OPERATION = r"(?:divided by|multiplied by|times|plus|minus|to the power of)"
_OPERAND_BEFORE = re.compile(rf"(?:\b(?:(?:half|root|multiple|reciprocal) of|twice)|\d {_OPERATION}) $", re.I)
_OPERAND_AFTER = re.compile(
    rf" (?:squared|cubed|factorial|(?:hundred|thousand)ths|and a half|or (?:more|less|so|{SPELLED_NUMBER})"
    rf"|(?:{_OPERATION}|to|through) \d+|over \d+$)\b"
)
_CHANGES_TO = re.compile(r"(?i)\b(?:round|increas|decreas|reduc|chang|ris|rose|gr[eo]w|f[ae]ll|drop|go|went)")
_BOUND = re.compile(r"(?i)(?:at (?:least|most)|over|under|above|below|up to) -?[\d.]+")
_ASKS_FOR_BOUND = re.compile(r"(?i)\b(?:least|most|minimum|maximum|fewest|smallest|largest|greatest)\b")
_BREAKS_OFF = re.compile(r"(?:\S+ ){2}(?:\S+:|to|by|the|of|and|we)\s*$")
_GUESS = re.compile(r"\b(?:maybe|perhaps|possibly|could be|might be|may be)\b", re.I)
_ASIDE = re.compile(
    r"\W*(?:(?:let me |let's |to |we can |double.)*(?:check|verify)|verification|note\b|let me know)", re.I
)
_GIVES_UP = re.compile(r"(?i)\b(?:wrong|incorrect|mistake|not (?:sure|right|correct)|(?:don't|do not) know)\b|^no\W*$")
_REASON = re.compile(
    r",? (?:because|since|which|where|while|whereas|as (?:shown|required|expected))\b"
    r"|, (?:as|not|for|when|so)\b| - (?=[A-Za-z]{3})"
    r"|; (?=(?!or\b|maybe\b|perhaps\b)(?:\S+ )?[a-z]{3,} [a-z]{2,})"
)
_CHOICE = r"(?:(?i:option|choice|letter) )?[(\[]? ?([A-J]) ?[)\]]?"


@dataclass(frozen=True)
class Question:
    """What is known about the task: its prompt, its normalized answer, and what kind of answer that is."""

    text: str = ""
    reference: str = ""
    kind: Kind = "expression"

    @functools.cached_property
    def normalized(self) -> str:
        return normalize(self.text[-MAX_PROMPT_LENGTH:])

    @functools.cached_property
    def numbers(self) -> set[str]:
        return _numbers_in(self.normalized)


@dataclass(frozen=True)
class Span:
    """A stretch of mathematics in a sentence, with the text on either side."""

    before: str
    text: str
    after: str


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()] or [""]


def stated_value(text: str, question: Question) -> str | None:
    """Return the value in text that is marked as the answer. That is all of it, unless it is a sentence."""
    if len(text) > MAX_ANSWER_LENGTH:
        return closing_value(text, question) if has_words(text[-MAX_ANSWER_LENGTH:]) else None
    answer = normalize(text)
    if compact(answer).casefold() == compact(question.reference).casefold():
        return answer
    if question.kind == "choice":
        return _choice(answer, is_marked=True)
    if question.kind == "words":
        return _words(answer, question)
    if len(sentences(text)) > 1 and has_words(answer):
        return closing_value(text, question)
    answer = re.sub(r"^(?:\([A-J]\)|[A-J][.:)]) (?=[-\d\\])", "", answer)  # an option's letter before its value
    if _BOUND.fullmatch(answer) and not _ASKS_FOR_BOUND.search(question.normalized):
        return None
    value = _without_comment(_with_restatement(answer))
    if not has_words(re.sub(r"\b(?:and|or)\b", "", split_unit(value)[0])) or is_quantity(value):
        return value
    return _asserted(text, question, is_marked=True)


def closing_value(text: str, question: Question) -> str | None:
    """Return the value in the last sentence that has one. Checks and courtesies may follow it."""
    closing = [sentence[-MAX_ANSWER_LENGTH:] for sentence in sentences(text)[-MAX_CLOSING_SENTENCES:]]
    while closing:
        raw = closing.pop()
        sentence, previous = normalize(raw), normalize(closing[-1]) if closing else ""
        if _continues_guessing(previous, sentence):
            return None
        if closing and _ASIDE.match(sentence):
            continue
        if _BREAKS_OFF.search(raw[-80:]) and not _numbers_in(sentence) and question.kind != "words":
            return None  # The solution is unfinished, so what came before was only a step.
        if question.kind == "choice":
            value = _choice(sentence, is_marked=False)
            if value and re.match(r"\(?[A-J][).:] ", sentence) and re.match(r"\(?[A-J][).:] ", previous):
                return None  # The response only lists the options again.
        elif question.kind == "words":
            value = None if closing and re.search(r"(?i)\bhope\b|!$", sentence) else _words(sentence, question)
        else:
            value = _asserted(raw, question, is_marked=False)
        is_repeat = len(sentence.split()) > 3 and sentence.casefold() in question.normalized.casefold()
        if value and not is_repeat and not sentence.endswith("?"):
            return value
        says_more = re.search(rf"=|{_ASSERTS} [A-Za-z]$", sentence) or not _numbers_in(sentence) <= question.numbers
        if _GIVES_UP.search(sentence) or (says_more and not sentence.endswith("?")):
            return None
    return None


def spans(sentence: str) -> list[Span]:
    """Find the mathematics in a sentence. Values joined by "and" or "or" form one span, so guesses stay a list."""
    bounds: list[tuple[int, int]] = []
    position = 0
    for gap in [*re.finditer(rf"{WORD}|(?<=[a-z]{{2}}):|(?<!\d ): |(?<=[a-z]{{2}})-(?=[a-z]{{2}})", sentence), None]:
        piece = sentence[position : gap.start() if gap else None]
        value = _trimmed(piece)
        if re.search(r"[\d\\=]|[A-Za-z]", value):
            start = position + piece.index(value)
            between = sentence[bounds[-1][1] : start] if bounds else ""
            if re.fullmatch(r"(?:(?: [a-z]+)?,? \(?or(?: maybe| perhaps| possibly)?|,? and|,? maybe) ", between):
                bounds[-1] = bounds[-1][0], start + len(value)
            else:
                bounds.append((start, start + len(value)))
        position = gap.end() if gap else position
    return [Span(sentence[:start], sentence[start:end], sentence[end:]) for start, end in bounds]


def _trimmed(piece: str) -> str:
    """Strip the punctuation and the unmatched brackets that belong to the surrounding prose."""
    piece = piece.strip(" ,;:?#'/").rstrip(".").removeprefix(". ")
    excess = len(re.findall(r"[(\[]", piece)) - len(re.findall(r"[)\]]", piece))
    if excess > 0:
        piece = piece[:-1] if piece.endswith("(") else piece.removeprefix("(")
    elif excess < 0:
        piece = piece[1:] if piece.startswith(")") else piece.removesuffix(")")
    return piece.strip(" ,")


def _asserted(raw: str, question: Question, is_marked: bool) -> str | None:
    """Return the value that one sentence, not yet normalized, asserts as its result."""
    sentence = normalize(re.sub(r"<<[^<>]*>>|^\s*(?:[-*•]|\d\)) (?=\S+ )", "", raw))  # GSM8K's notes, and a bullet
    if has_words(sentence) or "=" in sentence:  # A closing "!" is then punctuation, and not a factorial.
        sentence = re.sub(r"(?<=[a-z\d])!$", "", sentence)
    if question.kind == "number":
        if "/" in question.reference or "frac" in question.reference:
            sentence = re.sub(r"(?<=\d) out of (?=\d+$)", "/", sentence)
        sentence = re.sub(r"(?<= )[a-z]{2} (?=\d)", _as_prose, sentence)
        sentence = re.sub(r"(?<=\d)([mg])\b", r" \1", sentence)
        sentence = re.sub(r"\b(?:negative|minus) (?=\d)(?<!\d minus )", "-", sentence)
    candidates = [span for whole in spans(sentence) for span in _split_clauses(whole)]
    if question.kind == "number":
        candidates = [span for span in candidates if re.search(r"\d|=|\\", span.text)]
    else:  # A lone letter usually names what is asked for.
        values = [span for span in candidates if len(span.text) > 1 or span.text.isdigit() or not span.after]
        candidates = values or candidates
    candidates = [span for span in candidates if not _DENIED_BEFORE.search(span.before[-80:])]
    candidates = [span for span in candidates if not _DENIED_AFTER.match(span.after)]
    spelled = re.search(rf"(?:^|(?:{_ASSERTS}|=) )({SPELLED_NUMBER})(?: [a-z]+)?$", sentence)
    if spelled and not any(_is_asserted(span) and not span.text.endswith("=") for span in candidates):
        return spelled[1]
    if not candidates or (len(candidates) > 1 and len(_GUESS.findall(sentence)) > 1):
        return None
    bold = [normalize(text) for text in re.findall(r"\*\*([^*]+)\*\*", raw)]
    best = max(reversed(candidates), key=lambda span: _rank(span, bold, question))
    is_only = is_marked or all(span is best or _is_reason(span) for span in candidates)
    if not _is_result(best, question, is_only) or _is_operand(best):
        return None
    unit = re.match(rf" (?:square |cubic )?{KNOWN_UNIT}(?<! in)(?<! am)(?: per\b)?", best.after)
    return _without_comment(best.text) + (unit[0] if unit else "")


def _as_prose(word: re.Match[str]) -> str:
    """Replace two letters before a number with a separator: they are a word in some language, not two variables."""
    return word[0] if has_words(word[0] + "0") else ": "


def _split_clauses(span: Span) -> list[Span]:
    """Split a span at a comma that separates clauses and not list items, as in "After day 2, 15 apples are left"."""
    parts = split_outside_brackets(span.text, ", ")
    is_clause_break = re.match(
        r"(?i)(?:.* )?(?:in|on|at|after|by|for|if|when|since|with|as)\b[^,]*$", span.before[-80:]
    )
    if len(parts) != 3 or not is_clause_break or _AFTER_ASSERTION.search(span.before[-80:]):
        return [span]
    first, _, second = parts
    return [Span(span.before, first, f", {second}{span.after}"), Span(f"{span.before}{first}, ", second, span.after)]


def _rank(span: Span, bold: list[str], question: Question) -> tuple[bool, ...]:
    """Return a sort key for how likely the span is to be the answer. Among equal keys, the last span wins."""
    is_bold = any(split_unit(text)[0] == span.text for text in bold)
    is_object = not _is_asserted(span) and bool(_AFTER_PREPOSITION.search(span.before[-12:]))
    is_new = not _numbers_in(span.text) <= question.numbers
    return is_bold, not _is_reason(span), _is_asserted(span), is_new or "=" in span.text, not is_object


def _is_reason(span: Span) -> bool:
    """Return whether the span stands in a closing clause that explains or qualifies the answer."""
    clause = re.search(r"\w.* (because|since|where|when|if) (?:(?!\bso\b|, ).)*$|\([^)]*$", span.before[-200:])
    return clause is not None and not (clause[1] in ("when", "if") and span.text.startswith("="))


def _is_asserted(span: Span) -> bool:
    is_equation = "=" in span.text or r"\approx" in span.text
    return is_equation or bool(_AFTER_ASSERTION.search(span.before[-80:])) or span.after.startswith(" is the ")


def _is_result(span: Span, question: Question, is_only: bool) -> bool:
    """Return False for a calculation that is still to be done, and for a number only quoted from the question."""
    if question.kind == "number" and "=" not in span.text and is_arithmetic(span.text):
        return False
    is_quoted = bool(numbers := _numbers_in(span.text)) and numbers <= question.numbers
    if is_quoted and question.kind == "number" and " and " in span.text:
        return False
    return _is_asserted(span) or is_only or not is_quoted


def _is_operand(span: Span) -> bool:
    """Return whether words make the span part of a larger value, as in "half of 72" or the range "70 to 72"."""
    if _OPERAND_AFTER.match(span.after):
        return True
    ends_a_range = re.search(r"\d (?:to|through) $", span.before[-12:]) and not _CHANGES_TO.search(span.before)
    return "=" not in span.text and bool(ends_a_range or _OPERAND_BEFORE.search(span.before[-30:]))


def is_arithmetic(text: str) -> bool:
    """Return whether the text only adds, subtracts or multiplies plain numbers."""
    operator = r"[-+*x]|\\times|\\cdot|\\div"
    is_calculation = re.fullmatch(rf"(?:[\d.()/ ]|{operator})+", text) and re.search(rf"[\d)] ?(?:{operator})", text)
    return bool(is_calculation)


def _numbers_in(text: str) -> set[str]:
    return set(re.findall(r"\d+(?:\.\d+)?", text))


def _with_restatement(answer: str) -> str:
    """Rewrite `1/3 (or 0.33)` and `72 (48 + 24)` as lists, which match only if their items agree."""
    match = re.fullmatch(r"(.+) \( ?(or |\\approx |= )?([^()]+)\)", answer)
    if match and (match[2] or (read_number(match[1]) is not None and is_arithmetic(match[3]))):
        return f"{match[1]} or {match[3]}" if match[2] != r"\approx " else rf"{match[1]} \approx {match[3]}"
    return answer


def _without_comment(answer: str) -> str:
    answer = _REASON.split(answer)[0]
    comment = re.search(r" \((?!or )([^()]*)\)$", answer)
    return answer[: comment.start()] if comment and has_words(comment[1]) else answer


def _continues_guessing(previous: str, sentence: str) -> bool:
    if re.match(r"(?i)or\b", sentence) or (_GUESS.search(sentence) and _GUESS.search(previous)):
        return True
    if {previous.casefold(), sentence.casefold()} in ({"yes", "no"}, {"true", "false"}):
        return True
    if previous != sentence and all(re.fullmatch(r"\(?[A-J]\)?", text) for text in (previous, sentence)):
        return True
    numbers = [read_number(text.rstrip("?")) for text in (previous, sentence)]
    return None not in numbers and numbers[0] != numbers[1]


def _choice(sentence: str, is_marked: bool) -> str | None:
    """Return the letter of the option that a sentence picks. The option's text may follow, but no other option."""
    if re.fullmatch(r"\(?[a-j]\)?", sentence) or (is_marked and re.match(r"\([a-j]\) ", sentence)):
        return sentence.lstrip("(")[0].upper()
    sentence = _REASON.split(sentence)[0]
    ending = r"(?:(?<=[)\]])|$|[.:,]| -| \(| is (?:the )?(?:correct|right|best|answer)| (?=\d)|(?<=[B-H]) (?=[a-z]))"
    picks = rf"(?:{_ASSERTS}|choose|pick|select|to|with|[Ss]o|Therefore|Thus|Hence)"
    lead = rf"(?:^|{picks}{_HEDGES}[ ,:]*|(?=[Oo]ption |[Cc]hoice ))"
    match = re.search(rf"{lead}{_CHOICE}(?![A-Za-z']){ending}", sentence)
    if not match:
        return None
    rest = sentence[match.end(1) :]
    if _DENIED_BEFORE.search(sentence[: match.start()]) or _DENIED_AFTER.match(rest[1:]):
        return None
    others = re.findall(r"\(([A-J])\)|\b([A-J])\)|^\)?(?:,| and|/)? ?([A-J])\b(?! [a-z])|\bor \(?([A-J])\b", rest)
    return None if {"".join(letters) for letters in others} - {match[1]} else match[1]


def _words(sentence: str, question: Question) -> str | None:
    """Return a leading "yes" or "no", or else the words that the sentence asserts at its end."""
    if compact(sentence).casefold() == compact(question.reference).casefold():
        return sentence
    yes_or_no = re.match(
        r"(?i)(?:(?:so|thus|therefore),? )?(yes|no|true|false)(?:[,.!:;]| -)(?!\W*(?:or |(?:and )?(?:yes|no\b)))",
        sentence,
    )
    if yes_or_no and question.reference.casefold() in ("yes", "no", "true", "false"):
        return yes_or_no[1]
    sentence = _without_comment(sentence)
    assertion = re.match(rf".*{_ASSERTS}{_HEDGES} (.+)", sentence)
    return (assertion[1] if assertion else sentence) or None
