"""Recognise an answer that only repeats the question, such as `3 + 18` for "What is 3 + 18?"."""

import math
import re

from rollbook.answers.notation import split_outside_brackets
from rollbook.answers.quantities import read_number, split_unit
from rollbook.answers.statements import Question, is_arithmetic, spans


def repeats_question(answer: str, question: Question) -> bool:
    """Such an answer has the right value, but leaves the work undone. An answer in the reference's form never does."""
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
        return False  # it may be both a given of the problem and its answer
    asked = (side for span in spans(question.normalized) for side in span.text.split("="))
    return len(_terms(value)) > 1 and _terms(value) in map(_terms, asked)


def _is_reduced_fraction(value: str, numbers: list[str]) -> bool:
    is_fraction = read_number(value) is not None and all(number.isdigit() for number in numbers)
    return is_fraction and math.gcd(*map(int, numbers)) == 1 and numbers[-1] != "1"


def _terms(expression: str) -> list[str]:
    """The numbers, names and operators, whatever their order and brackets."""
    expression = re.sub(r"\\frac|\\div", "/", re.sub(r"\\times|\\cdot|\*", " ", expression))
    return sorted(re.findall(r"\d+(?:\.\d+)?|\\[A-Za-z]+|[A-Za-z]|[-+/^!|]", expression))
