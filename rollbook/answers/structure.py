"""Parse a normalized answer into lists, tuples, matrices and relations. The leaves stay text."""

import itertools
import re
from dataclasses import dataclass

from rollbook.answers.notation import bracket_depths, split_outside_brackets
from rollbook.answers.quantities import read_number


@dataclass(frozen=True)
class Unordered:
    """Several solutions, a set, or a union of intervals."""

    items: tuple["Answer", ...]


@dataclass(frozen=True)
class Ordered:
    """A point, a vector or an interval, with its two brackets. A matrix is a vector of rows."""

    items: tuple["Answer", ...]
    brackets: str = "()"


@dataclass(frozen=True)
class Relation:
    """An equation or an inequality, which may be a chain. Inequalities are turned to use only `<` and `\\le`."""

    sides: tuple["Answer", ...]
    operators: tuple[str, ...]

    @property
    def is_equation(self) -> bool:
        return set(self.operators) <= {"=", r"\approx", r"\in"}


Answer = str | Unordered | Ordered | Relation

_LIST_SEPARATOR = r"(?:[,;] ?)?(?<![A-Za-z])(?:and|or)\b|[,;或和]"
_RELATION = r"=|<|>|\\(?:le|ge|ne|in|approx)(?![a-z])"
_MATRIX = re.compile(r"[(\[]? ?\\begin\{(?:[pb]?matrix|array\} ?\{[lcr|]*)\}(.*)\\end\{\w+\} ?[)\]]?")
_SCALED_MATRIX = re.compile(r"(-?(?:\d+|\\frac(?:\{(?:[^{}]|\{\d+\})+\}){2})) ?(\\begin\{[pb]matrix\}.*)")
_BRACKETED = re.compile(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])")
_NAME = re.compile(r"(?:\\(?:angle|triangle|Delta) )?(?:\\?[A-Za-z] ?)+'*(?:_ ?\w|_ ?\{[^{}]*\})? ?(?:\([\w, ]*\))?")
_FLIPPED = {">": "<", r"\ge": r"\le"}


def parse(text: str) -> Answer:
    text = text.strip()
    if read_number(text) is not None:
        return text
    if len(parts := _split(text, _LIST_SEPARATOR)) > 1:
        return _unordered(parts)
    if len(choices := _expand_signs(text)) > 1:
        return _unordered(choices)
    if len(pieces := split_outside_brackets(text, _RELATION)) > 1:
        return _relation([parse(side) for side in pieces[::2]], pieces[1::2])
    if len(parts := _split(text, r"\\cup(?![a-z])| U ")) > 1:
        return _unordered(parts)
    if (scaled := _SCALED_MATRIX.fullmatch(text)) and isinstance(entries := parse(scaled[2]), Ordered):
        return _scaled(entries, scaled[1])
    if (matrix := _MATRIX.fullmatch(text)) and "\\begin" not in matrix[1]:
        rows = [tuple(map(parse, row.split("&"))) for row in matrix[1].split("\\\\") if row.strip()]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        return Ordered(tuple(itertools.chain(*rows)) if is_vector else tuple(map(Ordered, rows)))
    if (match := _BRACKETED.fullmatch(text)) and _is_balanced(match[2]):
        return _bracketed(*match.groups())
    return Ordered((r"-\infty", r"\infty")) if text == r"\mathbb{R}" else text


def is_name(answer: Answer) -> bool:
    """Return whether the left side of an equation only labels the right side, like `x`, `f(n)` or `(a, b)`."""
    if isinstance(answer, Ordered):
        return all(map(is_name, answer.items))
    return isinstance(answer, str) and bool(_NAME.fullmatch(answer))


def as_interval(relation: Relation) -> Answer | None:
    """Return the set that an inequality in one variable describes, such as `(1, 2]` for `1 < x \\le 2`."""
    sides, operators = relation.sides, relation.operators
    if operators == (r"\ne",) and is_name(sides[0]):
        return Unordered((Ordered((r"-\infty", sides[1])), Ordered((sides[1], r"\infty"))))
    if not set(operators) <= {"<", r"\le"}:
        return None
    if len(sides) == 2 and _is_variable(sides[0]):
        sides, operators = (r"-\infty", *sides), ("<", *operators)
    elif len(sides) == 2:
        sides, operators = (*sides, r"\infty"), (*operators, "<")
    if len(sides) != 3 or not _is_variable(sides[1]):
        return None
    return Ordered((sides[0], sides[2]), ("(" if operators[0] == "<" else "[") + (")" if operators[1] == "<" else "]"))


def _is_variable(answer: Answer) -> bool:
    return is_name(answer) and answer not in (r"\pi", r"\infty", "e")


def _split(text: str, separator: str) -> list[str]:
    return split_outside_brackets(text, separator)[::2]


def _unordered(parts: list[str]) -> Answer:
    items: list[Answer] = []
    for part in filter(None, map(str.strip, parts)):
        item = parse(part)
        is_inner_set = part.startswith("\\{") and all(other.startswith("\\{") for other in parts)
        items += item.items if isinstance(item, Unordered) and not is_inner_set else [item]
    return items[0] if len(items) == 1 else Unordered(tuple(items))


def _relation(sides: list[Answer], operators: list[str]) -> Relation:
    if set(operators) <= _FLIPPED.keys():
        return Relation(tuple(reversed(sides)), tuple(_FLIPPED[operator] for operator in reversed(operators)))
    return Relation(tuple(sides), tuple(operators))


def _scaled(answer: Answer, factor: str) -> Answer:
    if isinstance(answer, Ordered):
        return Ordered(tuple(_scaled(item, factor) for item in answer.items))
    return rf"({factor}) \cdot ({answer})" if isinstance(answer, str) else answer


def _bracketed(opening: str, inside: str, closing: str) -> Answer:
    if opening in ("\\{", "{"):
        condition = re.fullmatch(r" ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\||:|\\mid)(.*)", inside)
        return parse(condition[1] if condition else inside)
    brackets = "()" if opening == "\\langle" else opening + closing
    if len(parts := _split(inside, "[,;]")) > 1:
        return Ordered(tuple(map(parse, parts)), brackets)
    return parse(inside) if brackets in ("()", "[]") else opening + inside + closing


def _expand_signs(text: str) -> list[str]:
    r"""Return every value that `\pm` stands for. With `\mp` the signs are linked, and otherwise independent."""
    pieces = re.split(r"\\(pm|mp)(?![a-z])", text)
    signs = pieces[1::2]
    if not 0 < len(signs) <= 3 or text.startswith("\\{"):
        return [text]
    linked = [["+-"[(sign == "mp") != flip] for sign in signs] for flip in (False, True)]
    choices = linked if "mp" in signs else itertools.product("+-", repeat=len(signs))
    return ["".join(itertools.chain(*zip(pieces[::2], [*choice, ""], strict=True))) for choice in choices]


def _is_balanced(text: str) -> bool:
    depths = bracket_depths(text)
    return min(depths) == 0 == depths[-1]
