"""Decide whether two normalized answers are the same, and whether an answer only repeats the question."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import mpmath

from rollbook.answers.notation import compact, has_words, split_outside_brackets
from rollbook.answers.pool import shared_pool
from rollbook.answers.quantities import is_quantity, last_place, read_number, split_unit, units_conflict
from rollbook.answers.statements import Question, is_arithmetic, spans
from rollbook.answers.structure import Answer, Ordered, Relation, Unordered, as_interval, is_name, parse

ROUNDING_TOLERANCE = 1e-5  # relative; a decimal with six significant digits passes for the exact value
FLOAT_TOLERANCE = 1e-6  # relative; the noise in a float that a program or a spreadsheet wrote
EXACT_TOLERANCE = 1e-30  # far above the evaluator's own rounding

_mp = mpmath.MPContext()  # The global context is left to user code.
_mp.dps = 50
_SYNONYMS = {"true": "yes", "false": "no", r"\emptyset": "none", "no solution": "none", "no solutions": "none"}
_SYNONYMS |= {"empty set": "none", "does not exist": "dne"}
_DATE_OR_CODE = re.compile(r"\d+([-/.])\d+\1\d+")
_ON_INTEGERS = re.compile(r"floor|ceil|!|binom|mod|sum|prod|\(-1\) ?\^")


@dataclass(frozen=True)
class Comparison:
    timeout: float
    tolerance: float | None = None  # relative; in place of the default rules for rounding

    def same(self, expected: str, actual: str) -> bool:
        """Return whether the two answers are equal. Raise TimeoutError if an expression takes too long to evaluate."""
        if compact(expected) == compact(actual):
            return True
        if re.fullmatch("[a-j]", expected) and re.fullmatch(rf"\(?{expected.upper()}\)?", actual):
            return True  # a choice in lower case
        if re.fullmatch(r"-?0,\d+%?", expected) and self.same(expected.replace(",", "."), actual):
            return True  # a decimal comma; as a list, it is compared below
        if is_quantity(expected):
            actual = re.sub(r"^(-?\d+),(\d+)(?=$|[ %°])", r"\1.\2", actual)  # a decimal comma
        natural = [re.sub(r"\\log(?!_)", r"\\ln", text) for text in (expected, actual)]
        if r"\ln" in expected + actual and natural != [expected, actual] and self.same(*natural):
            return True  # a bare log is also tried in base 10, below
        if re.fullmatch("[A-J]{2,}", expected):
            actual = re.sub(r"(?<=\b[A-J])(?:,? and |, ?| )(?=[A-J]\b)", "", actual)  # several choices
        return self._match(parse(expected), parse(actual))

    def _match(self, expected: Answer, actual: Answer) -> bool:
        if isinstance(expected, Relation) and isinstance(actual, Relation):
            return self._relations_match(expected, actual)
        if isinstance(expected, Unordered) and isinstance(actual, Unordered):
            return self._lists_match(expected.items, actual.items)
        if isinstance(actual, Relation):
            return any(self._match(expected, value) for value in self._stated_values(actual))
        if isinstance(expected, Relation) and (is_name(expected.sides[0]) or not _has_variables(expected)):
            return any(self._match(value, actual) for value in self._stated_values(expected))
        if isinstance(expected, Relation):
            return (interval := as_interval(expected)) is not None and self._match(interval, actual)
        if isinstance(expected, str) and isinstance(actual, str):
            return self._scalars_match(expected, actual)
        if isinstance(expected, Ordered) and isinstance(actual, Ordered):
            could_be_interval = len(expected.items) == 2 and not isinstance(expected.items[0], Ordered)
            same_kind = expected.brackets == actual.brackets or not could_be_interval
            return same_kind and self._in_order(expected.items, actual.items)
        if isinstance(expected, Ordered) and isinstance(actual, Unordered):  # a point without its brackets
            return expected.brackets == "()" and self._in_order(expected.items, actual.items)
        if isinstance(expected, Unordered) and isinstance(actual, Ordered):
            return _assigns_variables(expected.items) and self._in_order(expected.items, actual.items)
        # A list equals one value only if it repeats that value, like "0.5 or 1/2". A list of guesses does not.
        if isinstance(actual, Unordered) and len(actual.items) == 2 and self._rounds_to(*actual.items):
            return any(self._match(expected, item) for item in actual.items)
        if isinstance(actual, Unordered):
            return bool(actual.items) and all(self._match(expected, item) for item in actual.items)
        return isinstance(expected, Unordered) and all(self._match(item, actual) for item in expected.items or [""])

    def _in_order(self, expected: Sequence[Answer], actual: Sequence[Answer]) -> bool:
        return len(expected) == len(actual) and all(map(self._match, expected, actual))

    def _lists_match(self, expected: Sequence[Answer], actual: Sequence[Answer]) -> bool:
        if _assigns_variables(expected) and not _assigns_variables(actual):
            return self._in_order(expected, actual)
        if len(expected) != len(actual):
            return False
        unmatched = list(actual)
        for item in expected:
            if (partner := next((other for other in unmatched if self._match(item, other)), None)) is None:
                return False
            unmatched.remove(partner)
        return True

    def _stated_values(self, relation: Relation) -> list[Answer]:
        r"""Return the values that a relation states: its last side, and in `1/3 \approx 0.33` the exact side too."""
        if not relation.is_equation:
            return [interval] if (interval := as_interval(relation)) else []
        exact, last = relation.sides[-2:]
        return [last, exact] if self._rounds_to(exact, last) else [last]

    def _rounds_to(self, exact: Answer, decimal: Answer) -> bool:
        """Return whether a decimal only restates a fraction or another exact form, as 0.33 does 1/3."""
        if not isinstance(exact, str) or not isinstance(decimal, str):
            return False
        exact, decimal = split_unit(exact)[0], split_unit(decimal)[0]
        is_exact_form = re.search(r"[/\\^]", exact) and not _has_variables(exact) and not last_place(exact)
        if not is_exact_form or not (place := last_place(decimal)):
            return False
        values = [self._constant(text) for text in (exact, decimal)]
        return None not in values and bool(abs(values[0] - values[1]) < 0.999 * _real(place))

    def _relations_match(self, expected: Relation, actual: Relation) -> bool:
        if len(expected.sides) == len(actual.sides) > 2 and expected.operators == actual.operators:
            return self._in_order(expected.sides, actual.sides)
        if expected.is_equation and actual.is_equation:
            if self._match(expected.sides[0], actual.sides[0]) and is_name(expected.sides[0]):
                return any(self._match(value, actual) for value in self._stated_values(expected))
        elif r"\in" in (*expected.operators, *actual.operators):
            return any(self._match(value, actual) for value in self._stated_values(expected))
        elif expected.operators != actual.operators:
            return False
        if self._in_order(expected.sides, actual.sides):
            return True
        ends = [side for relation in (expected, actual) for side in (relation.sides[0], relation.sides[-1])]
        if not all(isinstance(side, str) and side for side in ends):
            return False
        if len(expected.sides) > 2 and not expected.is_equation:
            return False
        return self._proportional(f"{ends[0]}-({ends[1]})", f"{ends[2]}-({ends[3]})", expected.operators[0])

    def _proportional(self, expected: str, actual: str, operator: str) -> bool:
        """Return whether one relation is the other, rearranged and scaled. An inequality needs a positive scale."""
        pairs = self._value_pairs(expected, actual)
        if len(pairs) < 2 or not all(value and _mp.isfinite(value) for pair in pairs for value in pair):
            return False
        ratios = [first / second for first, second in pairs]
        keeps_direction = operator not in ("<", r"\le") or ratios[0].real > 0
        return keeps_direction and all(abs(ratio / ratios[0] - 1) < 1e-12 for ratio in ratios)

    def _scalars_match(self, expected: str, actual: str) -> bool:
        if not expected or not actual:
            return False
        if compact(expected) == compact(actual) or _as_words(expected) == _as_words(actual):
            return True
        if _DATE_OR_CODE.fullmatch(expected):
            return re.findall(r"[1-9]\d*", expected) == re.findall(r"[1-9]\d*", actual) and "+" not in actual
        (first, first_unit), (second, second_unit) = split_unit(expected), split_unit(actual)
        if not units_conflict(first_unit, second_unit) and self._values_match(first, second):
            return True
        if (first_unit == "%") != (second_unit == "%"):
            return self._values_match(_hundredth(first, first_unit), _hundredth(second, second_unit))
        could_be_variables = any(re.fullmatch(r"[A-Za-z](?![A-Za-z]).*", unit) for unit in (first_unit, second_unit))
        return could_be_variables and self._values_match(expected, actual)

    def _values_match(self, expected: str, actual: str) -> bool:
        if compact(expected) == compact(actual):
            return True
        if ":" in expected and ":" in actual:  # 3:30 may be a time, so it is not 1:10
            return self._in_order(*([part.strip() for part in text.split(":")] for text in (expected, actual)))
        expected, actual = (re.sub(r"^(\d+) ?: ?([1-9]\d*)$", r"\1/\2", text) for text in (expected, actual))
        numbers = read_number(expected), read_number(actual)
        if numbers[0] is not None and numbers[1] is not None:
            are_counts = all(number.denominator == 1 and abs(number) < 10**15 for number in numbers if number)
            if numbers[0] == numbers[1] or (are_counts and self.tolerance is None):
                return numbers[0] == numbers[1]
        elif not _is_expression(expected) or not _is_expression(actual):
            return False
        pairs = self._value_pairs(expected, actual)
        return bool(pairs) and all(self._close(first, second, (expected, actual)) for first, second in pairs)

    def _close(self, first: Any, second: Any, texts: tuple[str, str]) -> bool:
        if _mp.isinf(first) or _mp.isinf(second):
            return bool(first == second)
        difference, size = abs(first - second), max(abs(first), abs(second))
        if self.tolerance is not None:
            return bool(difference <= self.tolerance * abs(first))
        if places := [_real(place) for text in texts if (place := last_place(text))]:
            # Rounding explains a difference below the last written digit. A cent off in a large sum is an error.
            explained = max(*places, FLOAT_TOLERANCE * min(size, 1000))
            return bool(difference <= ROUNDING_TOLERANCE * size and difference < 0.999 * explained)
        if any(re.search(r"\.\d{5}", text) for text in texts):
            return bool(difference <= ROUNDING_TOLERANCE * size)
        return bool(difference <= EXACT_TOLERANCE * (size if any(map(_has_variables, texts)) else min(size, 1)))

    def _constant(self, expression: str) -> Any:
        values = _evaluate(expression, self.timeout)
        return values["real"][0] if len(values) == 1 else None

    def _value_pairs(self, expected: str, actual: str) -> list[tuple[Any, Any]]:
        """Return both expressions' values at each sample point where both are defined."""
        first, second = _evaluate(expected, self.timeout), _evaluate(actual, self.timeout)
        kinds = ["integer"] if _ON_INTEGERS.search(expected + actual) else ["real", "signed"]
        if len(first) == len(second) == 1:
            kinds = ["real"]
        pairs = []
        for kind in kinds if first and second else []:
            columns = [values["real"] * 100 if len(values) == 1 else values[kind] for values in (first, second)]
            pairs += [pair for pair in zip(*columns, strict=False) if pair[0] is not None and pair[1] is not None]
        return pairs[:1] if len(first) == len(second) == 1 else pairs


def repeats_question(answer: str, question: Question) -> bool:
    """Return whether the answer only repeats the question, such as `3 + 18` for "What is 3 + 18?".

    Such an answer has the right value, but leaves the work undone. An answer in the reference's form never counts.
    """
    sides = split_outside_brackets(answer, "=")[::2]
    value = split_unit(sides[-1])[0]
    is_a_check = len(sides) > 1 and sides[0].isdigit()  # 21 = 3 + 18
    if is_a_check or _terms(value) == _terms(question.reference.rpartition("=")[2]):
        return False
    if read_number(value) is not None and not re.search("/|frac", value):
        return False
    numbers = re.findall(r"\d+(?:\.\d+)?", value)
    if question.kind == "number" and is_arithmetic(value) and set(numbers) <= question.numbers:
        return True
    if _is_reduced_fraction(value, numbers) and question.numbers != set(numbers):
        return False  # The fraction may be both a given of the problem and its answer.
    asked = (side for span in spans(question.normalized) for side in span.text.split("="))
    return len(_terms(value)) > 1 and _terms(value) in map(_terms, asked)


def _is_reduced_fraction(value: str, numbers: list[str]) -> bool:
    is_fraction = read_number(value) is not None and all(number.isdigit() for number in numbers)
    return is_fraction and math.gcd(*map(int, numbers)) == 1 and numbers[-1] != "1"


def _terms(expression: str) -> list[str]:
    """Return the numbers, names and operators, whatever their order and brackets."""
    expression = re.sub(r"\\frac|\\div", "/", re.sub(r"\\times|\\cdot|\*", " ", expression))
    return sorted(re.findall(r"\d+(?:\.\d+)?|\\[A-Za-z]+|[A-Za-z]|[-+/^!|]", expression))


@functools.lru_cache(2048)
def _evaluate(expression: str, timeout: float) -> dict[str, list[Any]]:
    """Return the values by kind of sample point. A constant has just one value, and unreadable text has none."""
    if (number := read_number(expression)) is not None:
        return {"real": [_real(number)]}
    values = shared_pool().evaluate(expression, timeout) or {}
    return {kind: [parts and _complex(*parts) for parts in column] for kind, column in values.items()}


def _real(number: Fraction) -> Any:
    """Convert to an mpmath number, with enough digits to keep a large integer exact."""
    return _mp.fdiv(number.numerator, number.denominator, prec=number.numerator.bit_length() + 200)


def _complex(real: str, imaginary: str) -> Any:
    parts = [_mp.mpf(text) if "inf" in text else _real(Fraction(Decimal(text))) for text in (real, imaginary)]
    return _mp.mpc(*parts) if parts[1] else parts[0]


def _hundredth(value: str, unit: str) -> str:
    if unit != "%":
        return value
    return f"{value}e-2" if re.fullmatch(r"-?[\d.]+", value) else rf"\frac{{{value}}}{{100}}"


def _as_words(text: str) -> str:
    """Return words in a canonical form that ignores case. Variables stay as they are, since their case matters."""
    if not has_words(text) and not re.fullmatch(r"[A-Za-z]{3,}|\\emptyset|[^\x00-\x7f]+", text):
        return text
    words = re.sub(r"^(?:an?|the) |[.!]+$", "", text.casefold())
    return compact(re.sub(r"(?<=[a-z])-(?=[a-z]{2})", "", _SYNONYMS.get(words, words)))


def _is_expression(text: str) -> bool:
    """Return whether text is algebra. As products of variables, `sey` would equal `yes`, and `ACB` equal `ABC`."""
    if read_number(text) is not None:
        return True
    if re.fullmatch("[A-Za-z0-9 ]+", text) and (has_words(text) or re.search(r"[A-Za-z]\d", text)):
        return False
    if re.fullmatch("[A-Za-z]{2,}", text):
        return bool(re.fullmatch("[^eiouA-Z]{2}|[xyz]{3}", text))
    return not re.search(r"\d \.?\d|\.\.|dots|[_?]$|(?<![\\A-Za-z{])[A-Za-z]{4,}(?!.*[}^])", text)


def _has_variables(answer: Answer) -> bool:
    if isinstance(answer, str):
        return bool(re.search("[A-Za-z]", re.sub(r"\\(?:frac|sqrt|cdot|times|div|pi|binom)", "", answer)))
    return any(map(_has_variables, answer.sides if isinstance(answer, Relation) else answer.items))


def _assigns_variables(items: Sequence[Answer]) -> bool:
    """Return whether a list gives values to different variables, like `x = 1, y = 2`."""
    names = {item.sides[0] for item in items if isinstance(item, Relation) and item.is_equation}
    return len(names) == len(items) > 1
