"""Evaluate an expression at fixed sample points.

Two expressions are equal if their values agree at every point. This needs no symbolic simplification, which can run for
hours. The code changes mpmath's global precision and may be slow on absurd input, so it runs only in the pool.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import mpmath

from rollbook.answers.expressions import Tree, parse_expression

DIGITS = 60  # the working precision, beyond the digits of a constant's integer part
MAX_DIGITS = 20_000  # a value with a longer integer part, such as 9^9^9, is treated as undefined
MAX_ARGUMENT = 10**6  # the largest argument of an exponent, a factorial or a periodic function

Point = Callable[[str], Any]  # from a variable's name to its value
Values = dict[str, list[list[str] | None]]  # for each kind of point, the real and imaginary parts at each point

# For each kind of sample point, how a variable's value is drawn and how many points there are.
_POINTS: dict[str, tuple[Callable[[random.Random], float], int]] = {
    "real": (lambda rng: rng.uniform(0.1, 1) * rng.choice([1, 1, 3, 9]), 8),
    "signed": (lambda rng: rng.uniform(-9, 9), 12),
    "integer": (lambda rng: rng.randint(2, 40), 24),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"div": mpmath.fdiv, "max": max, "min": min}
_TAKE_ANY_SIZE = ("div", "log", "ln", "floor", "ceil", "fabs", "fmod", "max", "min")


def evaluate(expression: str) -> Values | None:
    """Return the values by kind of point, or None for unreadable text. An undefined value is None.

    A constant has just one value.
    """
    try:
        tree = parse_expression(expression)
        is_constant = not _variables(tree) - {"i"}
    except (ValueError, RecursionError):
        return None
    counts = {"real": 1} if is_constant else {kind: count for kind, (_, count) in _POINTS.items()}
    return {kind: [_value_at(tree, kind, n, is_constant) for n in range(count)] for kind, count in counts.items()}


def _variables(tree: Tree) -> set[str]:
    if tree[0] == "variable":
        return {tree[1]}
    names = {name for operand in tree if isinstance(operand, tuple) for name in _variables(operand)}
    return names - {tree[1]} if tree[0] in ("fsum", "fprod") else names


@functools.lru_cache(4096)
def _sample(kind: str, number: int, name: str) -> Any:
    """Draw a variable's value at one point. Its name is the seed, so it has the same value in every expression."""
    return mpmath.j if name == "i" else mpmath.mpf(_POINTS[kind][0](random.Random(f"{name} {number}")))


def _value_at(tree: Tree, kind: str, number: int, is_constant: bool) -> list[str] | None:
    """Return the real and imaginary parts as decimal text. A large constant keeps every digit before its point."""
    compute = functools.partial(_compute, tree, functools.partial(_sample, kind, number), kind == "signed")
    try:
        with mpmath.workdps(digits := DIGITS):
            value = compute()
        if is_constant and mpmath.isfinite(value) and abs(value) > 1000:
            with mpmath.workdps(digits := DIGITS + mpmath.mag(value) // 3):
                value = compute()
        return None if mpmath.isnan(value) else [mpmath.nstr(part, digits) for part in (value.real, value.imag)]
    except (ArithmeticError, ValueError, TypeError, AttributeError, NotImplementedError, RecursionError):
        return None


def _compute(tree: Tree, point: Point, real_only: bool) -> Any:
    """Evaluate the tree. With `real_only`, complex values are undefined, since a root's branch is a convention."""
    operation, *operands = tree
    if operation == "variable":
        return point(operands[0])
    if operation == "constant":
        return +getattr(mpmath, operands[0])
    if operation == "number":
        value = mpmath.mpf(operands[0])
    elif operation in ("fsum", "fprod"):
        index, first, last, term = operands

        def term_at(n: int) -> Any:
            return _compute(term, lambda name: mpmath.mpf(n) if name == index else point(name), real_only)

        start, stop = (int(_compute(limit, point, real_only)) for limit in (first, last))
        combine = mpmath.fadd if operation == "fsum" else mpmath.fmul
        value = functools.reduce(combine, map(term_at, range(start, stop + 1)), mpmath.mpf(operation == "fprod"))
    else:
        value = _apply(operation, [_compute(operand, point, real_only) for operand in operands])
    if (real_only and value.imag) or (mpmath.isfinite(value) and abs(mpmath.mag(value or 1)) > 3.3 * MAX_DIGITS):
        raise ValueError("out of range")
    return value


def _apply(operation: str, arguments: list[Any]) -> Any:
    noise = mpmath.eps * 2**20
    if operation == "mul":
        return mpmath.fprod(arguments)
    if operation == "add":
        total = mpmath.fsum(arguments)
        return mpmath.mpf(0) if abs(total) < noise * max(map(abs, arguments)) < mpmath.inf else total
    if abs(arguments[-1]) > MAX_ARGUMENT and operation not in _TAKE_ANY_SIZE:
        raise OverflowError
    if operation == "power":
        base, exponent = arguments
        root = mpmath.nint(1 / exponent.real) if exponent.real else 0
        is_odd_root = not base.imag and base.real < 0 and root % 2 and abs(root * exponent - 1) < noise
        return -mpmath.power(-base, exponent) if is_odd_root else mpmath.power(base, exponent)
    if operation in ("floor", "ceil") and abs(arguments[0] - mpmath.nint(arguments[0])) < noise * abs(arguments[0]):
        return mpmath.nint(arguments[0])
    value = (_FUNCTIONS.get(operation) or getattr(mpmath, operation))(*arguments)
    return mpmath.chop(value, noise) if operation in ("sin", "cos", "tan", "cot") else value
