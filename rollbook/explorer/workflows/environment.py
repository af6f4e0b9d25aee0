"""The loop between a model and a text environment with Gymnasium's `reset` and `step`."""

import contextlib
import functools
import re
import zlib
from typing import Any

from pydantic import Field, field_validator

from rollbook import plugins
from rollbook.calling import Lane, call
from rollbook.explorer.chat import Chat
from rollbook.explorer.content import as_content
from rollbook.explorer.workflows.asking import opening
from rollbook.plugins import Options
from rollbook.task import Task

CLOSE_TIMEOUT = 30.0


class Environment(Options):
    """Each episode makes its own environment. Its reward is the sum of the steps' rewards."""

    env: Any
    max_env_steps: int = Field(30, ge=1)
    history: bool = True  # false shows the model the latest observation alone
    system_prompt: str | None = None
    action_pattern: re.Pattern[str] = re.compile(r"(?s)<action>(.*?)</action>")
    judged: bool = False  # whether `explorer.reward` adds its score

    @field_validator("env")
    @classmethod
    def _exists(cls, spec: Any) -> Any:
        plugins.check("env", spec)
        return spec

    async def __call__(self, task: Task, chat: Chat) -> dict[str, float] | None:
        factory, options = plugins.check("env", self.env)
        with Lane() as lane:
            env = await call(functools.partial(factory, **options), timeout=None, lane=lane)
            try:
                await self._play(task, chat, env, lane)
            finally:
                with contextlib.suppress(TimeoutError):  # behind a call that is stuck
                    await call(getattr(env, "close", lambda: None), timeout=CLOSE_TIMEOUT, lane=lane)
        return None if self.judged else {}

    async def _play(self, task: Task, chat: Chat, env: Any, lane: Lane) -> None:
        seed = task.row.get("seed", zlib.crc32(task.id.encode()))  # one for the group, whose members share a baseline
        reset = functools.partial(env.reset, seed=seed, options=dict(task.row))
        observation, _ = await call(reset, timeout=None, lane=lane)
        chat.info.update(env_done=False, env_rounds=0)
        for rounds in range(1, self.max_env_steps + 1):
            if not self.history:
                chat.messages.clear()
            reply = await chat.send(opening(None if chat.messages else self.system_prompt, as_content(observation)))
            observation, reward, done, timed_out, _ = await call(env.step, self._action(reply), timeout=None, lane=lane)
            chat.reward_step(reward)
            chat.info.update(env_done=bool(done), env_rounds=rounds)
            if done or timed_out:
                break
        if not done:
            chat.stop_reason = "max_env_steps"

    def _action(self, reply: str) -> str:
        """The pattern's last match, or else the whole reply."""
        matches = [match[min(1, self.action_pattern.groups)] for match in self.action_pattern.finditer(reply)]
        return (matches[-1] or "" if matches else reply).strip()
