"""The parser and the evaluator, against latex2sympy and SymPy."""

import random

import pytest
from latex2sympy2_extended import latex2sympy

from rollbook.answers.evaluator import evaluate

SHAPES = [
    "{0}+{1}",
    "{0}-{1}",
    r"{0}\cdot {1}",
    r"{0}\div({1})",
    r"\frac{{{0}}}{{{1}}}",
    "-({0})^{{2}}",
    r"3\sqrt{{|{0}|}}",
    r"\pi\cdot\sin({0})",
    r"\cos^{{2}}({0})",
    r"\log_{{2}}(1+|{0}|)",
    r"e^{{\arctan({0})}}",
]
LEAVES = ["2", "7", "1.5", r"\pi", "4!", r"\binom{5}{2}", r"\sqrt[3]{5}", r"\lfloor 7/2\rfloor", "2^{-3}", r"\ln(3)"]


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    return rng.choice(SHAPES).format(random_expression(rng, depth - 1), random_expression(rng, depth - 1))


def test_values_agree_with_latex2sympy():
    rng = random.Random(0)
    for expression in (random_expression(rng, 2) for _ in range(30)):
        [[real, imaginary]] = evaluate(expression)["real"]
        expected = complex(latex2sympy(expression).evalf())
        assert complex(float(real), float(imaginary)) == pytest.approx(expected), expression


@pytest.mark.parametrize("text", ["", "1+", "(1", "1)", "(1,2)", r"\frac{1}", r"\int x dx", "2^", "|1", r"\sum n"])
def test_what_is_no_expression_has_no_value(text):
    assert evaluate(text) is None
