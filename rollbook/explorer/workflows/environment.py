"""The `environment` workflow: a model acts in a text environment that has Gymnasium's `reset` and `step`."""

import contextlib
import functools
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from rollbook import plugins
from rollbook.experience import Task
from rollbook.explorer.chat import Chat, last_content, last_stop_string
from rollbook.explorer.session import new_executor
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.plugins import Options
from rollbook.policy.vision.media_io import as_content
from rollbook.utils.concurrency import SerialExecutor

CLOSE_TIMEOUT = 30.0
_RETURN_VALUES = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def _env_factory(spec: plugins.Spec | Callable[[], object]) -> Callable[[], object]:
    """Return what creates an environment. Python code may pass a class or a function instead of its name."""
    if callable(spec):
        return spec
    factory, options = plugins.check("env", spec)
    return functools.partial(factory, **options)


def _check_env(spec: plugins.Spec) -> plugins.Spec:
    _env_factory(spec)
    return spec


EnvSpec = Annotated[Any, AfterValidator(_check_env)]  # the type of an option that names an environment


class Environment(Options):
    """Lets the model act in an environment, turn by turn.

    Each episode creates its own environment, and its reward is the sum of the step rewards.
    """

    env: EnvSpec  # The environment, named like any other component.
    max_env_steps: int = Field(30, ge=1)  # An episode that reaches this many steps ends normally.
    history: bool = True  # If false, the model sees only the latest observation.
    system_prompt: str | None = None  # A system message to put before the first observation.
    action_pattern: re.Pattern[str] = re.compile(r"(?s)<action>(.*?)</action>")  # Its last match is the action.
    judged: bool = False  # If true, the score from `explorer.reward` is added.

    async def __call__(self, task: Task, chat: Chat) -> dict[str, float] | None:
        factory = _env_factory(self.env)
        with new_executor(chat) as executor:
            env = await executor.call(factory)
            try:
                await self._run_episode(task, chat, env, executor)
            finally:
                with contextlib.suppress(TimeoutError):  # `close` may be queued behind a call that is stuck.
                    await executor.call(getattr(env, "close", lambda: None), timeout=CLOSE_TIMEOUT)
        return None if self.judged else {}

    async def _run_episode(self, task: Task, chat: Chat, env: Any, executor: SerialExecutor) -> None:
        seed = task.row.get("seed", zlib.crc32(task.id.encode()))  # A group shares a baseline, so it shares a seed.
        reset = functools.partial(env.reset, seed=int(seed), options=dict(task.row))
        observation, _ = _check_result("reset", await executor.call(reset))
        chat.info.update(env_done=False, env_rounds=0)
        for step in range(1, self.max_env_steps + 1):
            if not self.history:
                chat.messages.clear()
            system_prompt = None if chat.messages else self.system_prompt
            await chat.send(initial_messages(system_prompt, as_content(observation)))
            action = self._parse_action(last_content(chat), last_stop_string(chat))
            observation, reward, terminated, truncated, _ = _check_result("step", await executor.call(env.step, action))
            chat.reward_step(reward)
            chat.info.update(env_done=bool(terminated), env_rounds=step)
            if terminated or truncated:
                break
        if not terminated:
            chat.stop_reason = "max_env_steps"

    def _parse_action(self, content: str, stop: str) -> str:
        """Return the last match of `action_pattern`, or else the whole content without its stop string."""
        matches = list(self.action_pattern.finditer(content))
        if not matches:
            return content.removesuffix(stop).strip()
        action = matches[-1][1 if self.action_pattern.groups else 0]
        return (action or "").strip()


def _check_result(method: str, result: object) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(_RETURN_VALUES[method]):
        names = ", ".join(_RETURN_VALUES[method])
        raise TypeError(f"the environment's `{method}` must return ({names}), as Gymnasium's does, not {result!r:.60}")
    return result
