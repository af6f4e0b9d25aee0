"""The script behind `pool`: it parses LaTeX expressions and evaluates them at fixed sample points.

Two expressions are equal if their values agree at every point. This needs no symbolic simplification, which can run for
hours. The script imports nothing from Rollbook, so that it starts quickly and its forks stay small.
"""

import contextlib
import functools
import gc
import json
import os
import random
import re
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import mpmath
import sympy
from latex2sympy2_extended.latex2sympy2 import latex2sympy

DIGITS = 60  # of working precision, beyond the digits of a constant's integer part
MAX_DIGITS = 20_000  # a value with a longer integer part, such as 9^9^9, is treated as undefined
GRACE_SECONDS = 0.5  # of CPU time, after which a worker counts as stalled

# How a variable's value is drawn for each kind of sample point, and how many points there are of the kind.
_POINTS: dict[str, tuple[Callable[[random.Random], float], int]] = {
    "real": (lambda rng: rng.uniform(0.1, 1) * rng.choice([1, 1, 3, 9]), 8),
    "signed": (lambda rng: rng.uniform(-9, 9), 12),
    "integer": (lambda rng: rng.randint(2, 40), 24),
}
_GREEK = (
    "alpha|beta|gamma|delta|(?:var)?epsilon|zeta|eta|(?:var)?theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|(?:var)?phi|chi|"
    "psi|omega|Delta|Theta|Lambda|Sigma|Phi|Psi|Omega|hbar|ell"
)
_COMMAND_OR_VARIABLE = re.compile(
    rf"(?P<variable>(?:\\(?:d?dot|hat|bar|vec|tilde) ?\{{[^{{}}]*\}}|\\(?:{_GREEK})(?![A-Za-z])|[A-Za-z])"
    r"(?: ?_ ?(?:\w|\\[a-z]+|\{[^{}]*\}))?(?:'|\^ ?\{(?: ?\\prime)+ ?\})*)|\\[A-Za-z]+"
)
_FUNCTIONS = {"Abs": abs, "ceiling": mpmath.ceil, "Max": max, "Min": min, "Mod": mpmath.fmod}
_WARM_UP = [
    r"-\frac{3\sqrt{2}+\pi}{4x^{2}}-1.5\cdot 10^{-3}",
    r"2(a+b)(n-1)^{2}/3+\sqrt[3]{5}e^{-2t}",
    r"\sin(2t)\cos^{2}x+\ln 2-\log_{2}n+\lfloor\frac{n!}{2}\rfloor+\binom{2n}{n}+|x|",
]


def evaluate(expression: str) -> dict[str, Any] | None:
    """The expression's values for each kind of point, with None where it is undefined. None if it cannot be parsed."""
    try:
        tree, names = _parse(expression)
    except Exception:  # the parser raises the base class
        return None
    symbols = tree.free_symbols
    values = {}
    for kind, (draw, count) in _POINTS.items() if symbols else [("real", (_POINTS["real"][0], 1))]:
        seeds = ({symbol: random.Random(f"{names.get(symbol.name)} {n}") for symbol in symbols} for n in range(count))
        points = ({symbol: mpmath.mpf(draw(rng)) for symbol, rng in seed.items()} for seed in seeds)
        values[kind] = [_value_at(tree, point, real_only=kind == "signed") for point in points]
    return values


def _parse(expression: str) -> tuple[Any, dict[str, str]]:
    """Variables are renamed first, since the parser gives `E`, `d`, `T`, `\\gamma` and `a(b)` meanings of its own."""
    placeholders: dict[str, str] = {}

    def rename(match: re.Match[str]) -> str:
        name = re.sub(r"[\s{}^]|(?<=\\)var", "", match["variable"] or "").replace("\\prime", "'")
        is_called = match.string[match.end() :].lstrip().startswith("(") and (name or match[0] == r"\pi")
        number = placeholders.setdefault(name, str(len(placeholders))) if name not in ("", "e") else None
        return (match[0] if number is None else f" z_{{{number}}} ") + (r"\cdot " if is_called else "")

    expression = re.sub(r"(?<![\d.])(\d+\.?\d*)[eE]([-+]?\d\d+|\d)(?![\d.])", r"(\1\\cdot 10^{\2})", expression)
    expression = re.sub(r"(\d+(?:\.\d+)?)°", r"(\\frac{\1\\pi}{180})", expression)
    expression = re.sub(r"([_^]) ?(\w)", r"\1{\2}", expression)
    # The parser would read 2(3) as a mixed number, 2 + 3.
    expression = re.sub(r"(?<=[\d)]) ?(?=[({])|(?<=\)) ?(?=\d|\\frac)", r"\\cdot ", expression)
    expression = _COMMAND_OR_VARIABLE.sub(rename, expression).strip().removeprefix("+")
    tree = latex2sympy(expression, normalization_config=None)
    if not isinstance(tree, sympy.Expr):
        raise ValueError("not an expression")
    if "i" in placeholders and not tree.has(sympy.Sum, sympy.Product):
        with sympy.evaluate(False):
            tree = tree.xreplace({sympy.Symbol(f"z_{placeholders['i']}"): sympy.I})
    return tree, {f"z_{number}": name for name, number in placeholders.items()}


def _value_at(tree: Any, point: dict[Any, Any], real_only: bool) -> list[str] | None:
    """The real and imaginary parts as decimal text. A large constant keeps every digit of its integer part."""
    try:
        with mpmath.workdps(DIGITS):
            value = _compute(tree, point, real_only)
        digits = DIGITS if point or not value or mpmath.isinf(value) else DIGITS + max(0, mpmath.mag(value) // 3)
        with mpmath.workdps(digits):
            value = value if point else _compute(tree, point, real_only)
            return None if mpmath.isnan(value) else [mpmath.nstr(part, digits) for part in (value.real, value.imag)]
    except (ArithmeticError, ValueError, TypeError, AttributeError, RecursionError):
        return None


def _compute(node: Any, point: dict[Any, Any], real_only: bool) -> Any:
    if node.is_Symbol:
        return point[node]
    if node.is_Float:
        return mpmath.mpf(str(node))
    if node in (sympy.oo, -sympy.oo):
        return mpmath.mpf(float(node))
    if node.is_Atom:
        return mpmath.mpmathify(node.evalf(mpmath.mp.dps))
    if isinstance(node, sympy.Sum | sympy.Product):
        variable, *limits = node.limits[0]
        first, last = (int(_compute(limit, point, real_only)) for limit in limits)
        terms = (_compute(node.function, point | {variable: mpmath.mpf(n)}, real_only) for n in range(first, last + 1))
        return mpmath.fsum(terms) if isinstance(node, sympy.Sum) else mpmath.fprod(terms)
    arguments = [_compute(argument, point, real_only) for argument in node.args]
    value = _apply(type(node).__name__, arguments)
    if (real_only and value.imag) or (mpmath.isfinite(value) and abs(mpmath.mag(value or 1)) > 3.3 * MAX_DIGITS):
        raise ValueError("out of range")
    return value


def _apply(name: str, arguments: list[Any]) -> Any:
    noise = mpmath.eps * 2**20
    if name == "Mul":
        return mpmath.fprod(arguments)
    if name == "Add":
        total = mpmath.fsum(arguments)
        return mpmath.mpf(0) if abs(total) < noise * max(map(abs, arguments)) < mpmath.inf else total
    if abs(arguments[-1]) > 10**6 and name not in ("log", "floor", "ceiling", "Abs"):
        raise OverflowError
    if name == "Pow":
        base, exponent = arguments
        root = mpmath.nint(1 / exponent.real) if exponent.real else 0
        is_odd_root = not base.imag and base.real < 0 and root % 2 and abs(root * exponent - 1) < noise
        return -mpmath.power(-base, exponent) if is_odd_root else mpmath.power(base, exponent)
    if name in ("floor", "ceiling") and abs(arguments[0] - mpmath.nint(arguments[0])) < noise * abs(arguments[0]):
        return mpmath.nint(arguments[0])
    value = (_FUNCTIONS.get(name) or getattr(mpmath, name))(*arguments)
    return mpmath.chop(value, noise) if name in ("sin", "cos", "tan", "cot") else value


def serve_requests(connection: socket.socket) -> None:
    """Answer one line of JSON with another, until the connection closes or a request has been slow."""
    stalled = False

    def step_aside(timeout: float, *_: object) -> None:
        nonlocal stalled
        stalled = True
        connection.sendall(b"stalled\n")
        signal.setitimer(signal.ITIMER_REAL, timeout)  # SIGALRM has no handler, so the kernel ends this process
        os.nice(19)

    for line in connection.makefile("rb"):
        expression, timeout = json.loads(line)
        signal.signal(signal.SIGPROF, functools.partial(step_aside, timeout))
        signal.setitimer(signal.ITIMER_PROF, min(GRACE_SECONDS, timeout))
        values = evaluate(expression)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(json.dumps(values).encode() + b"\n")
        if stalled:  # a process cannot raise its priority again
            return


def main() -> None:
    """Fork a worker for each socket that arrives on standard input, until that closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    sys.set_int_max_str_digits(0)
    for expression in _WARM_UP:  # the parser builds its tables on first use
        evaluate(expression)
    gc.freeze()  # so that garbage collection in a worker does not copy the shared pages
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                with contextlib.suppress(ConnectionError):
                    serve_requests(connection)
                os._exit(0)


if __name__ == "__main__":
    main()
