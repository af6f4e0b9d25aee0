"""An agent on the OpenAI Agents SDK. It knows nothing of Rollbook; calculator_agent.yaml trains it."""

import json
import operator
import sys

from agents import Agent, AgentsException, Runner, function_tool, set_tracing_disabled


@function_tool
def calculator(expression: str) -> str:
    """Work out an expression."""
    left, sign, right = expression.split()
    return str({"+": operator.add, "-": operator.sub, "*": operator.mul}[sign](int(left), int(right)))


def example(a: int, b: int) -> list[dict[str, str]]:
    """Show one use of the tool. The model is small, and has never seen a tool call."""
    arguments = json.dumps({"expression": f"{a} * {b}"})
    return [
        {"role": "user", "content": f"What is {a} * {b}?"},
        {"type": "function_call", "call_id": f"call_{a}", "name": "calculator", "arguments": arguments},
        {"type": "function_call_output", "call_id": f"call_{a}", "output": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


set_tracing_disabled(True)
history = [*example(12, 34), *example(507, 86), *json.load(sys.stdin)["messages"]]
try:
    print(Runner.run_sync(Agent(name="Calculator", tools=[calculator]), history, max_turns=2).final_output)
except AgentsException:  # A crash would not be trained on. A wrong answer teaches the model to avoid it.
    print("No answer.")
