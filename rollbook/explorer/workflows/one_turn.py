"""The default workflow, `single_turn`, and the initial messages that all chat workflows start from."""

from rollbook.experience import Task
from rollbook.explorer.chat import Chat
from rollbook.policy.messages import Message


async def single_turn(task: Task, chat: Chat, system_prompt: str | None = None) -> None:
    """Send the task's prompt, and end the episode after one response."""
    chat.tools = list(task.tools)
    await chat.send(initial_messages(system_prompt, task.prompt))


def initial_messages(system_prompt: str | None, prompt: object) -> list[Message]:
    """Return the system prompt, if there is one, followed by `prompt`: a list of messages, or a user's content."""
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if isinstance(prompt, list) and all(isinstance(item, dict) and "role" in item for item in prompt):
        return [*system, *prompt]
    return [*system, {"role": "user", "content": prompt}]
