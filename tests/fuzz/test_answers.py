"""The `math` reward agrees with `fractions.Fraction`, and gives a score to anything that a model writes."""

import contextlib
from decimal import Decimal
from fractions import Fraction

from hypothesis import assume, example, given
from hypothesis import strategies as st

from rollbook import Task
from rollbook.answers.reference import check_reference, read_reference
from rollbook.explorer.rewards import math
from tests.fuzz.strategies import ODD_CHARACTERS, edited, examples, joined, json_values

MARKERS = [r"\boxed{%s}", "<answer>%s</answer>", "Answer: %s", "#### %s", "So the answer is $%s$."]
markers = st.sampled_from(MARKERS)


def spellings(number):
    """Return several exact ways to write a fraction."""
    sign, top, bottom = "-" * (number < 0), abs(number.numerator), number.denominator
    forms = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    if bottom == 1:
        forms += [str(top), f"{top:,}", f"{top:,}".replace(",", r"{,}"), f"{top}.00", rf"{top} \text{{ cm}}"]
    elif top > bottom:
        forms += [rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}", f"{top // bottom} {top % bottom}/{bottom}"]
    if 10**6 % bottom == 0:
        decimal = Decimal(f"{top * 10**6 // bottom}e-6")
        mantissa, exponent = f"{decimal:e}".split("e")
        forms += [f"{decimal:f}", f"{decimal:,f}", f"{decimal:e}", rf"{mantissa} \times 10^{{{int(exponent)}}}"]
    return st.sampled_from([sign + form for form in forms])


numerators = st.integers(-2000, 2000) | st.integers(-(10**25), 10**25)
fractions = st.builds(Fraction, numerators, st.sampled_from([1, 1, 1, 2, 3, 7, 8, 100, 999, 10**6]))


@examples(1.5)
@given(fractions, markers, st.data())
def test_a_number_equals_itself_in_any_spelling(number, marker, data):
    reference, answer = data.draw(spellings(number)), data.draw(spellings(number))
    assert math(marker % answer, Task(answer=reference)) == 1


def test_the_space_in_a_mixed_number_separates_no_thousands():
    assert math("Answer: 3 127/128", Task(answer="511/128")) == 1
    assert math("Answer: 3 127/128", Task(answer="3127/128")) == 0
    assert math("Answer: 1 000/3", Task(answer="1000/3")) == 1


@examples(1.5)
@given(fractions, markers, st.data())
def test_a_number_differs_from_another_unless_a_decimal_rounds_it(number, marker, data):
    near = [number + 1, number + Fraction(1, 1000), -number, 10 * number, 100 * number, Fraction(number.numerator)]
    other = data.draw(st.sampled_from(near) | fractions)
    reference, answer = data.draw(spellings(number)), data.draw(spellings(other))
    is_decimal = "." in reference + answer or "e-" in reference + answer or "^" in reference + answer
    assume(abs(number - other) > is_decimal * Fraction(1, 10**5) * max(abs(number), abs(other)))
    assert math(marker % answer, Task(answer=reference)) == 0


OPERATIONS = {
    "({}) + ({})": lambda left, right: left + right,
    r"\left({}\right) - \left({}\right)": lambda left, right: left - right,
    r"({}) \cdot ({})": lambda left, right: left * right,
    "({})({})": lambda left, right: left * right,
    r"\frac{{{}}}{{({})^2 + 1}}": lambda left, right: left / (right**2 + 1),
    r"\sqrt{{({})^{{2}}}} - ({})^3": lambda left, right: abs(left) - right**3,
    r"\lfloor {} \rfloor + \lceil {} \rceil": lambda left, right: Fraction(left // 1 - (-right // 1)),
    r"\max({}, {})": max,
}


def combine(form, left, right):
    return form.format(left[0], right[0]), OPERATIONS[form](left[1], right[1])


calculations = st.recursive(
    st.integers(-30, 30).map(lambda number: (str(number), Fraction(number))),
    lambda operands: st.builds(combine, st.sampled_from(list(OPERATIONS)), operands, operands),
    max_leaves=5,
)


@given(calculations)
def test_a_calculation_has_the_value_that_fractions_give(calculation):
    text, value = calculation
    assert math(rf"\boxed{{{text}}}", Task(answer=str(value))) == 1
    assert math(rf"\boxed{{{text}}}", Task(answer=str(value + Fraction(1, 10**9)))) == 0


REFERENCES = [
    *("41", "0.5", "10%", "5 cm", "1/3", "3:30", "2024-01-02", "101_2", r"2\sqrt{2}", "(a+1)^2", r"\infty", r"\ln 2"),
    *("x + y = 3", "y = 2x+3", r"1 < x \le 2", r"x \ne 1", "(1, 2]", "1, 2", "x = 1, y = 2", r"1 \pm \sqrt{2}", "2+3i"),
    *(r"(0, 1) \cup (2, 3)", r"\begin{pmatrix}1&2\\3&4\end{pmatrix}", r"\{1, 2\}", "B", "ABC", "yes", "New York"),
]
ATOMS = ["0", "1", "2", "0.5", "1e999", "10^{30}", "x", "y", "i", "e", "a half", r"\pi", r"\infty", r"\emptyset", ""]
FORMS = [
    *("%s+%s", "%s-%s", "%s/%s", "%s %s", "%s^{%s}", "%s_{%s}", "%s!%s", "%s:%s", "|%s|%s", "%s°%s", "%s%%%s"),
    *("%s = %s", "%s < %s", r"%s \ge %s", r"%s \ne %s", r"%s \in %s", r"%s \approx %s", r"%s \pm %s", r"%s \bmod %s"),
    *(
        "%s, %s",
        "%s or %s",
        "(%s, %s)",
        "[%s, %s)",
        r"\{%s, %s\}",
        r"%s \cup %s",
        r"\begin{pmatrix}%s\\%s\end{pmatrix}",
    ),
    *(r"\frac{%s}{%s}", r"\binom{%s}{%s}", r"\sqrt[%s]{%s}", r"\log_{%s}(%s)", r"\lfloor %s \rfloor %s"),
    *(r"\max(%s, %s)", r"\tan(%s)%s", r"\arcsin(%s)%s", r"\coth(%s)%s", r"\exp(%s, %s)", r"\sum_{k=%s}^{3} %s"),
]
formulas = st.recursive(
    st.sampled_from(ATOMS),
    lambda parts: st.builds(lambda form, left, right: form % (left, right), st.sampled_from(FORMS), parts, parts),
    max_leaves=5,
)
PIECES = [
    *ODD_CHARACTERS,
    *"019 .,:;=-+*/^_!?%$#&()[]{}<>|²½⑳٣\N{GREEK SMALL LETTER FINAL SIGMA}\N{LATIN SMALL LETTER DOTLESS I}",
    *(r"\boxed{", "<answer>", "</answer>", "Answer: ", "#### ", "<think>", "</think>", "**", "```", r"\text{", "\\\\"),
    *(" is ", " or ", " and ", " not ", "No, ", "Wait, ", "So ", "maybe ", " million", "third", "答案是", "9" * 1500),
]


@examples(1.5)
@given(st.sampled_from(REFERENCES), formulas)
@example("x + y = 3", r"x + y = \infty")
@example("1/3", "a th\N{LATIN SMALL LETTER DOTLESS I}rd")
@example("41", "⑳" * 1900 + "e999 million")
def test_any_formula_gets_a_score(reference, formula):
    assert math(rf"\boxed{{{formula}}}", Task(answer=reference), timeout=0.5) in (0, 1)


def test_a_letter_that_only_resembles_an_english_one_spells_no_number():
    assert math("\\boxed{f\N{LATIN SMALL LETTER DOTLESS I}ve}", Task(answer=0)) == 0


@examples(1.5)
@given(st.sampled_from(REFERENCES), st.sampled_from(REFERENCES), markers, st.data())
def test_any_response_gets_a_score(reference, other, marker, data):
    response = data.draw(edited(marker % reference, PIECES) | edited(marker % other, PIECES) | joined(PIECES, 12))
    assert math(response, Task(prompt="What is 3 + 18?", answer=reference), timeout=0.5) in (0, 1)


@given(formulas | st.sampled_from(REFERENCES).flatmap(lambda reference: edited(reference, PIECES)) | json_values())
def test_the_check_before_a_run_refuses_exactly_the_answers_that_the_reward_would(answer):
    def is_accepted(function):
        with contextlib.suppress(ValueError):
            function()
            return True
        return False

    is_checked = is_accepted(lambda: check_reference(answer))
    assert is_checked == is_accepted(lambda: math(r"\boxed{x + y = 1}", Task(answer=answer), timeout=0.5))


@given(formulas)
def test_an_accepted_answer_equals_itself(formula):
    try:
        read_reference(formula)
    except ValueError:
        assume(False)
    assert math(rf"\boxed{{{formula}}}", Task(answer=formula), timeout=0.5) == 1
