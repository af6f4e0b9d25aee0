"""The plainest workflow, and the opening that others share with it."""

from typing import Any

from rollbook.experience import Task
from rollbook.explorer.chat import Chat
from rollbook.policy.tokenizer import Message


async def single_turn(task: Task, chat: Chat, system_prompt: str | None = None) -> None:
    """Ask the task's prompt once."""
    chat.tools = list(task.tools)
    await chat.send(initial_messages(system_prompt, task.prompt))


def initial_messages(system_prompt: str | None, prompt: Any) -> list[Message]:
    """`prompt` is a user's content, or messages already."""
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    is_messages = isinstance(prompt, list) and all(isinstance(each, dict) and "role" in each for each in prompt)
    return [*system, *(prompt if is_messages else [{"role": "user", "content": prompt}])]
