r"""Find a response's final answer: the last `\boxed{}`, `<answer>`, `Answer:` line, `####` or closing statement."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rollbook.answers.notation import MAX_ANSWER_LENGTH, WORD, has_words, normalize
from rollbook.answers.statements import Question, closing_value, sentences, stated_value

MAX_MARKERS = 64  # Only this many markers of each kind are read, from the end of the response.
MIN_GUESSES = 3  # This many different answers in a row are guesses. Of two, the second counts as a correction.
MAX_VISIBLE_LENGTH = 100_000  # characters at the end of the text after the thinking

_THINKING_TAG = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
_THINKING_START = re.compile(
    rf"<{_THINKING_TAG}>|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis"
    r"|<\|channel>thought|to=self<\|message\|>|<\|content_thinking\|>",
    re.I,
)
_THINKING_END = re.compile(
    rf"</{_THINKING_TAG}>|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final"
    r"|<channel\|>|to=user<\|message\|>|<\|content_text\|>",
    re.I,
)
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</s>|<eos>|<end_of_turn>|</(?!answer)[a-z_]{2,20}>")
_MARKUP = re.compile(r"</?(?:b|i|u|em|strong)>|(?<![^\s*])~~[^\s~](?:[^~\n]{0,200}[^\s~])?~~(?![^\s.,*])")
_DISPLAY_MATH = re.compile(r"(?<!\\)\\\[(?:(?!\\[\[\]]).){1,2000}+\\\]|\$\$[^$]{1,2000}+\$\$", re.S)

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: ?\{| (?=\S))")
_TAG = re.compile(r"<(?:final_)?answer>", re.I)
_HASHES = re.compile(r"(?<!#)####(?!#) ?")
_LABEL = re.compile(
    r"\banswer[*_\"' ]{0,4}(?:[:\uff1a=\u2192]|[-\u2013\u2014] )"
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,4}$|答案[是为:\uff1a]{1,2}|故选[:\uff1a]?"
    r"|\banswer(?: to [^.\n]{1,60}?)?,? (?:is|should be|must be|would be|will be)\b[*:]{0,3}",
    re.I | re.M,
)
_RETRACTION = re.compile(
    r"\b(?:(?:that|this|it|which)(?: answer)?(?:'s| is| was| seems| looks)(?: \w+ly)? "
    r"(?:wrong|incorrect|a mistake|not (?:right|correct|it))|(?:that|this|it) (?:isn't|can't be|cannot be) "
    r"(?:right|correct)|I (?:made an? (?:mistake|error)|was wrong|miscounted|miscalculated|take (?:that|it) back)"
    r"|scratch that|oops|but (?:that|this) (?:misses|ignores|forgets|fails|overcounts|undercounts|double.counts)"
    r"|(?:that|this|it) (?:doesn't|does not) (?:seem|look|sound) (?:right|correct)|but (?:that|this) contradicts"
    r"|I (?:misread|misunderstood)|(?:ignore|disregard|forget) (?:that|this)[.,;!]"
    r"|let(?: me|'s) (?:start over|(?:start|try) again)[.:!]"
    r"|correction:|(?:wait|actually|hmm)[,.]* no\b|actually,? (?:it is|it's|it should be))"
    r"|(?:^\W*|[.?!] |\n)no(?:[.!]|,(?! there (?:is|are) no| other)| wait)"
    r"|^[ $*]*(?:\\\))? ?(?:\?|(?:is|was|would be) (?:wrong|incorrect|not (?:right|correct|the answer)))",
    re.I,
)
# These look like retractions, but are about another value: "If you got 40, that is wrong", "Any others? No."
_ABOUT_OTHER_VALUES = re.compile(
    r"\bif\b[^.\n]{0,200}|\b(?:others?|another|else|miss(?:ed)?)\b[^.?\n]{0,80}\? no\b", re.I
)
_SECOND_GUESS = re.compile(
    r"\W*(?:Or,? (?:maybe |perhaps )?"
    r"|(?:Alternatively, )?(?:[Ii]t|[Tt]he answer) (?:could|might|may) (?:also )?be )\W*\d"
)
_BULLET_WITH_WORDS = re.compile(r"[-•] \W*[A-Za-z]{3}")
_BULLETS = re.compile(r"(?:\n+ *[-*•] [^\n]+)+")
_DOUBT = re.compile(r"\b(?:wait|actually|but|however|hmm|on second thought)\b", re.I)
_CHECK = re.compile(r"\b(?:check|verif|confirm|match)", re.I)
_CONCLUSION = re.compile(r"\W*(?:so|therefore|thus|hence|actually)\b(?!.*\bin that case\b)", re.I)
_NEGATED = re.compile(
    r"(?:(?:\bnot|n't)(?: be)?|\b(?:mistake|trap|(?:wrong|incorrect) (?:answer|guess|result)) (?:is|was|would be))"
    r"[ $]*(?:\\\()? ?$"
)
_CORRECTED = re.compile(
    r"\W*(?:but |so |however, )?the (?:right|correct|actual|real|true) \w+ (?:is|should be) \W*\d", re.I
)
_COMMENT_ON_THE_ANSWER = re.compile(
    r"\W*(?:\w+ly )?(?:correct|right|consistent|verified|confirmed|reasonable|valid|unique|indeed|boxed|given|based|"
    r"in|as|above|the same|an? (?:integer|number))\b(?![^.]*[=:])",
    re.I,
)
# What may follow "the answer is" without replacing a number: a property of it, or its option's letter.
_DESCRIBES_A_NUMBER = re.compile(
    r"\W*(?:(?:rounded|expressed|written|an? \w+ (?:integer|number|fraction))\b(?![^.]*(?:[=:]|\d\W*$))"
    r"|(?:positive|negative|even|odd)(?:\W*$|,? (?:because|since|as)\b)|(?:option )?\(?[A-E]\W*$)"
)
_EXPLANATION = re.compile(r"\n\W{0,8}(?:explanation|reason|solution|check|verif|note|question|problem)", re.I)

_FILLER = r"[\s$,;/*&(]|\\[()\[\],; \\]|\\q?quad|\\text ?\{|\}|\b[a-z](?:_\w)? ?="
# Text like this between two boxes makes them alternatives, as in `\boxed{40} or \boxed{41}`, or items of one list.
_BETWEEN_GUESSES = re.compile(
    rf"(?:\n *- |{_FILLER}|and|(?:\. )?(?:or|alternatively|maybe|perhaps|possibly)|else"
    r"|(?:it )?(?:could|might|may) (?:also )?be)*+",
    re.I,
)
# Text like this between two marked answers says nothing, though it may number them.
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


@dataclass(frozen=True)
class Marked:
    """Text that a response marks as an answer, and where the marker starts and the text ends."""

    start: int
    end: int
    text: str
    is_box: bool = False


def final_answer(response: str, question: Question) -> str | None:
    """Return the final answer in normalized notation, or None if the response gives none."""
    text = visible_text(response, question.text)
    if (marked := last_marked(text, question)) is None:
        return closing_value(text, question)
    after = _ABOUT_OTHER_VALUES.sub("", text[marked.end :])
    if retraction := _RETRACTION.search(after[:MAX_ANSWER_LENGTH].replace("\u2019", "'")):
        return closing_value(after[retraction.start() :], question)
    if _SECOND_GUESS.match(after):
        return None
    conclusion = sentences(after)[-1]
    has_doubts = _DOUBT.search(after) and not _CHECK.search(after) and _CONCLUSION.match(conclusion)
    if has_doubts or (question.kind == "number" and _CORRECTED.match(conclusion)):
        return closing_value(conclusion, question) or stated_value(marked.text, question)
    return stated_value(marked.text, question)


def visible_text(response: str, prompt: str = "") -> str:
    """Return the text after the thinking, without a copy of the prompt. Unclosed thinking leaves nothing."""
    *thinking, text = _THINKING_END.split(response)
    prompt_opens_thinking = _THINKING_START.fullmatch(prompt.rstrip()[-7:])
    if _THINKING_START.search(text) or (prompt_opens_thinking and not thinking):
        return ""
    text = text.replace(prompt.strip(), "\n") if len(prompt.split()) > 2 else text
    text = _MARKUP.sub("", text.replace("\r\n", "\n"))  # HTML emphasis, and whatever is struck through
    text = _SPECIAL_TOKEN.sub("\n", text).strip()[-MAX_VISIBLE_LENGTH:]
    return _DISPLAY_MATH.sub(lambda math: math[0].replace("\n", " "), text)


def last_marked(text: str, question: Question) -> Marked | None:
    """Return the last marked answer. Adjacent boxes count as one list, which may be a list of guesses."""
    boxes, tagged = list(_boxes(text)), list(_tagged(text))
    others = [*_after_hashes(text), *itertools.islice(_labelled(text, question), 2 * MIN_GUESSES)]
    others = [other for other in others if not any(box.start < other.start < box.end for box in boxes if box.text)]
    markers = sorted([*boxes, *tagged, *others], key=lambda marked: marked.start)
    if not markers:
        return None
    last = markers[-1]
    if len(values := _values_in_a_row(text, markers)) >= MIN_GUESSES:
        return Marked(last.start, last.end, ", ".join(values), is_box=True)
    if len(tagged) > 1 and last is tagged[-1] and text[tagged[-2].end : last.start].strip(" ,\n") == "or":
        return Marked(tagged[-2].start, last.end, f"{tagged[-2].text} or {last.text}")
    if not last.is_box:
        return last if last in tagged else _with_values_below(text, last)
    items, start = [last.text], last.start
    for box in reversed(boxes[:-1]):
        gap = text[box.end : start]
        continues_the_list = question.kind == "list" and len(gap) < 80 and re.search(r"\b(?:and|or)\b|[,;]", gap)
        if box.end <= start and not (_BETWEEN_GUESSES.fullmatch(gap) or continues_the_list):
            break
        if box.end <= start and box.text not in items:
            items.insert(0, box.text)
        start = box.start
    items = [*_alternatives_before(text[:start]), *items, *_alternatives_after(text[last.end :])]
    return Marked(start, last.end, ", ".join(items), is_box=True)


def _alternatives_before(text: str) -> list[str]:
    """Return the unmarked values at the end of the text that a box then continues, as in `40 or \\boxed{41}`."""
    match = _LIST_BEFORE.search(text, max(0, len(text) - 200))
    values = re.split(r",? or |, ", match[1])[:-1] if match else []
    return values if match and (len(values) > 1 or " or " in match[1]) else []  # One comma may just end a clause.


def _alternatives_after(text: str) -> list[str]:
    """Return the unmarked values that are offered beside a box, at the start of the text that follows it."""
    if match := _OR_AFTER.match(text):
        return [sentences(match[1])[0].rstrip(").")]
    match = _LIST_AFTER.match(text)
    return re.split(r",(?: or)? ", match[1])[1:] if match else []


def _values_in_a_row(text: str, markers: list[Marked]) -> list[str]:
    """Return the different values of the last markers that follow each other with no reasoning between them."""
    values, start = [], markers[-1].end
    for marked in reversed(markers):
        if marked.end > start:
            continue  # This marker encloses the one after it.
        if not _PUNCTUATION.fullmatch(text[marked.end : start]):
            break
        values.append(normalize(marked.text[:MAX_ANSWER_LENGTH]))
        start = marked.start
    return list(dict.fromkeys(reversed(values)))


def _with_values_below(text: str, marked: Marked) -> Marked:
    """Join a column of bare values under `Answer:` into one list."""
    column = re.compile(r"(?:\n[-* ]*(?:[\d./]+|\(?[A-J]\)?) *(?=\n|$))+").match(text, marked.end)
    if not column or has_words(marked.text):
        return marked
    values = [line.removeprefix("- ") for line in (marked.text + column[0]).split("\n")]
    return Marked(marked.start, column.end(), ", ".join(values))


def _last_matches(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(pattern.finditer(text))[-MAX_MARKERS:]


def _boxes(text: str) -> Iterator[Marked]:
    for match in _last_matches(_BOX, text):
        rest = text[match.end() : match.end() + MAX_ANSWER_LENGTH]
        length = _closing_brace(rest) if match[0].endswith("{") else len(re.split(r"[\s$]", rest)[0])
        is_negated = _NEGATED.search(text[max(0, match.start() - 40) : match.start()])
        if length is None:  # A box that is never closed still replaces the answers before it.
            yield Marked(match.start(), len(text), "", is_box=True)
        elif rest[:length].strip() and not is_negated:  # An empty box only repeats the prompt's instruction.
            yield Marked(match.start(), match.end() + length + 1, rest[:length].strip(), is_box=True)


def _closing_brace(text: str) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def _tagged(text: str) -> Iterator[Marked]:
    for match in _last_matches(_TAG, text):
        content, *after = re.split(r"(?i)</(?:final_)?answer>", text[match.end() :], maxsplit=1)
        yield Marked(match.start(), len(text) - len("".join(after)), content.strip())


def _line_after(text: str, position: int) -> tuple[str, int]:
    """Return the rest of the line, or the next line with text if that is blank, and where it ends."""
    match = re.compile(r"(?:[\s:]|\*+(?=\s))*+([^\n]*)").match(text, position)
    assert match
    line = re.split(r"(?i)</(?:final_)?answer>", match[1])[0]
    return line, match.start(1) + len(line)


def _after_hashes(text: str) -> Iterator[Marked]:
    """Yield the answers after GSM8K's `####`, but not Markdown headings, which have words and more text below."""
    for match in _last_matches(_HASHES, text):
        line, end = _line_after(text, match.end())
        is_a_bare_heading = "\\boxed" in text[: match.start()] and not re.search(r"[\d\\]", line)
        is_last = not text[end:].strip() and not is_a_bare_heading
        if line and (is_last or not has_words(normalize(line[:MAX_ANSWER_LENGTH]))):
            yield Marked(match.start(), end, line)


def _is_an_aside(before: str, label: str) -> bool:
    """Return whether the start of a sentence makes its answer a supposition or a footnote."""
    doubts = r"if|whether|suppose|assume|(?:n't|not) (?:think|believe|say|sure)"
    is_supposed = re.search(rf"(?i)(?:\b|(?=n't|not))(?:{doubts}) (?:\w+ ){{1,2}}.$", before)
    is_counterfactual = "would" in label and re.search(r"(?i)\b(?:if|otherwise|had)\b", before)
    return bool(is_supposed or is_counterfactual or re.match(r"(?i)\W*note\b", before))


def _labelled(text: str, question: Question) -> Iterator[Marked]:
    """Yield the answers after labels such as `Answer:`, last first. "The answer is correct" states no answer."""
    for match in reversed(_last_matches(_LABEL, text)):
        line, end = _line_after(text, match.end())
        before = sentences(text[max(0, match.start() - 200) : match.start() + 1])[-1]
        if not line or _is_an_aside(before, match[0]):
            continue
        is_code = "=" in match[0] and text.count("```", 0, match.start()) % 2 == 1
        if is_code or (question.kind == "number" and _DESCRIBES_A_NUMBER.match(line[:MAX_ANSWER_LENGTH])):
            continue
        first_sentence = re.sub(r"(?<=\d)!$", "" if " is" in match[0] else "!", sentences(line)[0])
        is_prose = re.match(WORD, normalize(first_sentence[:200])) and question.kind not in ("words", "choice")
        if is_prose and " " in match[0].strip("#*: ") and _COMMENT_ON_THE_ANSWER.match(line):
            continue
        if is_prose and not re.search(r"(?i)final|\b(?:is|be)\b", text[max(0, match.start() - 6) : match.end()]):
            working = _EXPLANATION.split(text[end - len(line) :])[0]  # "Answer:" may introduce a whole solution
            marked = Marked(match.start(), end - len(line) + len(working), working)
        elif question.kind == "number" and _BULLET_WITH_WORDS.match(line) and (rest := _BULLETS.match(text, end)):
            marked = Marked(match.start(), rest.end(), line + rest[0])  # a breakdown, which ends in the total
        elif question.kind in ("words", "choice") and _COMMENT_ON_THE_ANSWER.fullmatch(line.rstrip(".!")[:200]):
            if normalize(line[:MAX_ANSWER_LENGTH]).casefold() != question.reference.casefold():
                continue
            marked = Marked(match.start(), end, line)
        else:
            marked = Marked(match.start(), end - len(line) + len(first_sentence), first_sentence)
            if text[: match.start()].endswith('"'):  # a field of a JSON object
                marked = Marked(match.start(), end, re.sub(r'\s*(?:, ?".*|\}\s*|,)$', "", line[:MAX_ANSWER_LENGTH]))
        is_last_word = not text[marked.end :].strip() and len(marked.text.split()) <= 3  # "Answer: none"
        if not is_prose or is_last_word or stated_value(marked.text, question):
            yield marked
