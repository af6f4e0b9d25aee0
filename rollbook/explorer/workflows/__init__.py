"""A workflow is an async function of a task and a chat. It returns the reward, or None to leave that to the judge."""

from rollbook.explorer.chat import Chat
from rollbook.task import Task

__all__ = ["Chat", "single_turn"]


async def single_turn(task: Task, chat: Chat, system_prompt: str | None = None) -> None:
    """Ask the task's prompt once."""
    messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    await chat.send([*system, *messages])
