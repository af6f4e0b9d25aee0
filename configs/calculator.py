"""A calculator tool, and multiplication tasks whose answers are too large to guess."""

import ast
import operator
import random
from collections.abc import Iterator
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Work out an expression of numbers, + - * / and brackets."""
    if len(expression) > 200:
        raise ValueError("the expression is longer than 200 characters")
    result = _evaluate(ast.parse(expression.strip(), mode="eval").body)
    return str(result.numerator if result.denominator == 1 else float(result))


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError(f"'{ast.unparse(node)}' is not arithmetic")


def products(count: int, first: int = 0) -> Iterator[dict[str, object]]:
    for number in random.Random(0).sample(range(810_000), 2000)[first : first + count]:
        a, b = (100 + offset for offset in divmod(number, 900))
        yield {"prompt": f"What is {a} * {b}?", "answer": a * b, "expression": f"{a} * {b}"}


def worked_examples(count: int, first: int = 0) -> Iterator[dict[str, object]]:
    """Yield SFT conversations for a warm-up, because the model has never seen a tool call."""
    parameters = {"properties": {"expression": {"type": "string"}}, "required": ["expression"], "type": "object"}
    schema = {"name": "calculator", "description": calculator.__doc__, "parameters": parameters}
    for row in products(count, first):
        call = {"name": "calculator", "arguments": {"expression": row["expression"]}}
        messages = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": str(row["answer"])},
            {"role": "assistant", "content": f"It is {row['answer']}."},
        ]
        yield {"messages": messages, "tools": [schema]}
