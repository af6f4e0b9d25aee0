"""The loop between a model and a text environment with Gymnasium's `reset` and `step`."""

import contextlib
import functools
import re
import zlib
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from rollbook import plugins
from rollbook.experience import Task
from rollbook.explorer.chat import Chat
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.plugins import Options
from rollbook.policy.vision.media_io import as_content
from rollbook.utils.concurrency import SerialExecutor

CLOSE_TIMEOUT = 30.0


def _checked(spec: Any) -> Any:
    plugins.check("env", spec)
    return spec


EnvSpec = Annotated[Any, AfterValidator(_checked)]  # an option that names an environment


class Environment(Options):
    """Each episode makes its own environment. Its reward is the sum of the steps' rewards."""

    env: EnvSpec
    max_env_steps: int = Field(30, ge=1)
    history: bool = True  # false shows the model the latest observation alone
    system_prompt: str | None = None
    action_pattern: re.Pattern[str] = re.compile(r"(?s)<action>(.*?)</action>")
    judged: bool = False  # whether `explorer.reward` adds its score

    async def __call__(self, task: Task, chat: Chat) -> dict[str, float] | None:
        factory, options = plugins.check("env", self.env)
        with SerialExecutor(chat._settings.shared_loop) as lane:
            env = await lane.call(functools.partial(factory, **options))
            try:
                await self._play(task, chat, env, lane)
            finally:
                with contextlib.suppress(TimeoutError):  # behind a call that is stuck
                    await lane.call(getattr(env, "close", lambda: None), timeout=CLOSE_TIMEOUT)
        return None if self.judged else {}

    async def _play(self, task: Task, chat: Chat, env: Any, lane: SerialExecutor) -> None:
        seed = task.row.get("seed", zlib.crc32(task.id.encode()))  # one for the group, whose members share a baseline
        reset = functools.partial(env.reset, seed=int(seed), options=dict(task.row))
        observation, _ = _unpacked("reset", "observation, info", await lane.call(reset))
        chat.info.update(env_done=False, env_rounds=0)
        for rounds in range(1, self.max_env_steps + 1):
            if not self.history:
                chat.messages.clear()
            reply = await chat.send(
                initial_messages(None if chat.messages else self.system_prompt, as_content(observation))
            )
            step = await lane.call(env.step, self._action(reply, chat._last_stop_string()))
            names = "observation, reward, terminated, truncated, info"
            observation, reward, done, timed_out, _ = _unpacked("step", names, step)
            chat.reward_step(reward)
            chat.info.update(env_done=bool(done), env_rounds=rounds)
            if done or timed_out:
                break
        if not done:
            chat.stop_reason = "max_env_steps"

    def _action(self, reply: str, stop: str) -> str:
        """The pattern's last match, or else the whole response without the stop string that ended it."""
        matches = list(self.action_pattern.finditer(reply))
        if not matches:
            return reply.removesuffix(stop).strip()
        action = matches[-1][1 if self.action_pattern.groups else 0]
        return (action or "").strip()


def _unpacked(method: str, names: str, result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise TypeError(f"the environment's `{method}` must return ({names}), as Gymnasium's does, not {result!r:.60}")
    return tuple(result)
