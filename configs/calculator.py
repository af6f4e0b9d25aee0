"""A calculator tool, and products that are too large to guess."""

import ast
import json
import operator
import random
from collections.abc import Iterator
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Work out an expression of numbers, + - * / and brackets."""
    if len(expression) > 200:
        raise ValueError("the expression is longer than 200 characters")
    result = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(result.numerator if result.denominator == 1 else float(result))


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError(f"'{ast.unparse(node)}' is not arithmetic")


def products(count: int, first: int = 0) -> Iterator[dict[str, object]]:
    """Each prompt starts with one worked example, which a small model needs."""
    call = json.dumps({"name": "calculator", "arguments": {"expression": "12 * 345"}})
    example = [
        {"role": "user", "content": "What is 12 * 345?"},
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "tool", "content": "4140"},
        {"role": "assistant", "content": "It is 4140."},
    ]
    for number in random.Random(0).sample(range(810_000), first + count)[first:]:
        a, b = (100 + each for each in divmod(number, 900))
        yield {"prompt": [*example, {"role": "user", "content": f"What is {a} * {b}?"}], "answer": a * b}
