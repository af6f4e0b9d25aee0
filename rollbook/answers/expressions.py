"""Parse a normalized LaTeX expression into a tree, in one pass.

The usual parser, latex2sympy, takes up to a second on a physics formula, and reads `2(3)` as 5 and `3 4` as 7. This one
takes microseconds, so a right answer never comes near the time limit. The tests check it against latex2sympy.
"""

import re
from typing import Any

Tree = tuple[Any, ...]  # an operation's name, then its operands

_GREEK = (
    "alpha|beta|gamma|delta|(?:var)?epsilon|zeta|eta|(?:var)?theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|(?:var)?phi|chi|"
    "psi|omega|Gamma|Delta|Theta|Lambda|Sigma|Phi|Psi|Omega|hbar|ell"
)
_VARIABLE = re.compile(
    rf"(?:\\(?:d?dot|hat|bar|vec|tilde) ?\{{[^{{}}]*\}}|\\(?:{_GREEK})(?![A-Za-z])|[A-Za-z])"
    r"(?: ?_ ?(?:\w|\\[a-z]+|\{[^{}]*\}))?(?:'|\^ ?\{(?: ?\\prime)+ ?\})*"
)
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE](?:[-+]?\d{2,4}|\d)(?![\d.]))?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|{_VARIABLE.pattern}|\\[A-Za-z]+|\\[{{}}]|\S")
_FUNCTION = re.compile(r"\\((?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|lg|ln|exp|max|min)")
_CLOSING = {"(": ")", "[": "]", "{": "}", "\\{": "\\}", "|": "|", r"\lfloor": r"\rfloor", r"\lceil": r"\rceil"}
_BRACKET_FUNCTIONS = {"|": "fabs", r"\lfloor": "floor", r"\lceil": "ceil"}
_CONSTANTS = {r"\pi": "pi", r"\infty": "inf", "e": "e"}
_PREFIXES = (r"\frac", r"\binom", r"\sqrt", r"\sum", r"\prod")
_PRODUCTS = {"*": "mul", r"\cdot": "mul", r"\times": "mul", "/": "div", r"\div": "div", r"\bmod": "fmod"}


def parse_expression(text: str) -> Tree:
    """Return the tree, or raise ValueError. A letter before a bracket is a factor, as in `n(n-1)`, not a function."""
    text = re.sub(r"(?<![\d.^_])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", text)  # a mixed number
    text = re.sub(r"(?<![\d.^_/])(\d+/\d+) (?=[\\A-Za-z(])", r"(\1)", text)  # 1/2 x is half of x, unlike 1/2x
    parser = _Parser(_TOKEN.findall(text))
    tree = parser.sum()
    parser.expect("")
    return tree


class _Parser:
    """Recursive descent, with one method for each level of precedence, from the loosest to the tightest."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens[::-1]
        self._open_brackets = [""]

    @property
    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _accept(self, token: str) -> bool:
        return self._next == token and bool(self._take())

    def expect(self, token: str) -> None:
        if (actual := self._take()) != token:
            raise ValueError(f"expected {token!r}, not {actual!r}")

    def sum(self) -> Tree:
        terms = [self._term()]
        while self._next in ("+", "-"):
            terms.append(self._term())
        tree = ("add", *terms) if len(terms) > 1 else terms[0]
        if self._next in (r"\over", r"\choose"):
            return "div" if self._take() == r"\over" else "binomial", tree, self.sum()
        return tree

    def _term(self) -> Tree:
        tree = self._signed()
        while self._next in _PRODUCTS:
            tree = _PRODUCTS[self._take()], tree, self._signed()
        return tree

    def _signed(self) -> Tree:
        if self._accept("-"):
            return "mul", ("number", "-1"), self._signed()
        return self._signed() if self._accept("+") else self._juxtaposed()

    def _juxtaposed(self, until_function: bool = False) -> Tree:
        factors = [self._power()]
        while self._starts_a_factor() and not (until_function and _FUNCTION.fullmatch(self._next)):
            factors.append(self._power())
        return ("mul", *factors) if len(factors) > 1 else factors[0]

    def _starts_a_factor(self) -> bool:
        token = self._next
        if token == "|":
            return self._open_brackets[-1] != "|"
        is_keyword = token in _CLOSING or token in _CONSTANTS or token in _PREFIXES
        return is_keyword or any(pattern.fullmatch(token) for pattern in (_NUMBER, _VARIABLE, _FUNCTION))

    def _power(self) -> Tree:
        tree = self._atom()
        while self._next in ("^", "!", "°"):
            if self._accept("^"):
                exponent = self._atom()
                tree = "power", tree, ("power", exponent, self._power()) if self._accept("^") else exponent
            elif self._accept("!"):
                tree = "fac2" if self._accept("!") else "factorial", tree
            else:
                self._take()
                tree = "radians", tree
        return tree

    def _atom(self) -> Tree:
        token = self._take()
        if token in _CONSTANTS:
            return "constant", _CONSTANTS[token]
        if _NUMBER.fullmatch(token):
            return "number", token
        if _VARIABLE.fullmatch(token):
            return "variable", re.sub(r"[\s{}^]|(?<=\\)var", "", token).replace(r"\prime", "'")
        if token in _CLOSING:
            [inside] = self._bracketed(token)
            return (_BRACKET_FUNCTIONS[token], inside) if token in _BRACKET_FUNCTIONS else inside
        if token in (r"\frac", r"\binom"):
            return "div" if token == r"\frac" else "binomial", self._atom(), self._atom()
        if token == r"\sqrt":
            degree = self._atom() if self._next == "[" else ("number", "2")
            return "power", self._atom(), ("div", ("number", "1"), degree)
        if token in (r"\sum", r"\prod"):
            return self._series(token)
        if function := _FUNCTION.fullmatch(token):
            return self._call(function[1].replace("arc", "a"))
        raise ValueError(f"unexpected {token!r}")

    def _bracketed(self, opening: str) -> list[Tree]:
        self._open_brackets.append(opening)
        items = [self.sum()]
        while self._accept(","):
            items.append(self.sum())
        self.expect(_CLOSING[self._open_brackets.pop()])
        return items

    def _series(self, command: str) -> Tree:
        self.expect("_")
        self.expect("{")
        index = self._take()
        self.expect("=")
        [first] = self._bracketed("{")
        self.expect("^")
        return "fsum" if command == r"\sum" else "fprod", index, first, self._atom(), self._term()

    def _call(self, name: str) -> Tree:
        base = self._atom() if self._accept("_") else ("number", "10")
        exponent = self._atom() if self._accept("^") else None
        if self._next in ("(", "[", "{", "\\{"):
            arguments = self._bracketed(self._take())
        else:
            arguments = [self._signed() if self._next == "-" else self._juxtaposed(until_function=True)]
        if name in ("log", "lg"):
            name, arguments = "log", [*arguments, base]
        elif exponent == ("mul", ("number", "-1"), ("number", "1")) and name not in ("ln", "exp"):
            name, exponent = f"a{name}", None  # the inverse function
        return ("power", (name, *arguments), exponent) if exponent else (name, *arguments)
