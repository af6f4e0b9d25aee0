"""From a task to its group: run the workflow's episodes, and judge those that finish."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollbook import plugins
from rollbook.buffer.control.reserving import Failure
from rollbook.calling import call
from rollbook.config import Config
from rollbook.experience import Experience, Group, finite
from rollbook.explorer.chat import Chat, ChatSettings, CutOff
from rollbook.explorer.engines import Engine
from rollbook.task import Task

log = logging.getLogger(__name__)

Score = tuple[float | None, dict[str, Any]]  # a reward, and what it adds to `info`


@dataclass(frozen=True)
class Rollout:
    group: Group | None  # None if no episode got as far as a model call
    failures: list[Failure]
    succeeded: bool  # some episode neither failed nor was cut off


class Rollouts:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._engine = config, engine
        self._workflow = plugins.build("workflow", config.explorer.workflow)
        self._reward = plugins.build("reward", config.explorer.reward)
        self._slots = asyncio.Semaphore(config.explorer.concurrency)
        self.unfinished = 0  # episodes that run or wait for a slot

    def start(self, task: Task, group_id: str, size: int, temperature: float) -> Awaitable[Rollout]:
        model, explorer = self._config.model, self._config.explorer
        limits = (model.max_prompt_tokens, model.max_response_tokens)
        settings = ChatSettings(self._config.seed, *limits, temperature, explorer.top_p, explorer.top_k, explorer.stop)
        self.unfinished += size  # at once, so that the caller's next reckoning counts them
        return self._run(task, group_id, size, settings)

    async def _run(self, task: Task, group_id: str, size: int, settings: ChatSettings) -> Rollout:
        results = await asyncio.gather(*(self._episode(task, group_id, member, settings) for member in range(size)))
        records = [record for own, _ in results for record in own]
        failures = [failure for _, failure in results if failure]
        if failures:
            log.warning(
                "%s: the %s failed in %d of %d episodes: %s",
                group_id,
                failures[0].stage,
                len(failures),
                size,
                failures[0].error,
            )
        succeeded = any(not failure and own[-1].finish_reason == "stop" for own, failure in results)
        group = Group(id=group_id, experiences=records) if records else None
        return Rollout(group, failures, succeeded)

    async def _episode(
        self, task: Task, group_id: str, member: int, settings: ChatSettings
    ) -> tuple[list[Experience], Failure | None]:
        episode_id, explorer = f"{group_id}/{member}", self._config.explorer
        chats: list[Chat] = []

        async def play() -> Score:
            chats.append(chat := Chat(self._engine, settings, task.id, episode_id))
            try:
                result = await call(self._workflow, task, chat, timeout=explorer.timeout)
            except* CutOff:
                result = None
            if not chat._records:
                raise RuntimeError("the workflow never called `await chat.send(...)`")
            chat._records[-1].replace(info=chat.info)  # an `info` that is not JSON is the workflow's failure
            return _score(result)

        async def judge() -> Score:
            response = chats[-1]._records[-1].response
            return _score(await call(self._reward, response, task, timeout=explorer.reward_timeout))

        try:
            async with self._slots:
                stage, score = "workflow", await self._try(play)
                records = chats[-1]._records
                if not isinstance(score, Exception):
                    if records[-1].finish_reason != "stop":
                        score = explorer.truncated_reward if records[-1].truncate_status else None, {}
                    elif score[0] is None and not score[1]:
                        stage, score = "reward", await self._try(judge)
        finally:
            self.unfinished -= 1

        if not isinstance(score, Exception):
            return [record.replace(reward=score[0], info=chats[-1].info | score[1]) for record in records], None
        error, trace = plugins.describe_failure(score), "".join(traceback.format_exception(score))
        records = [record.replace(info={"error": error}) for record in records]
        if records and stage == "workflow" and records[-1].finish_reason != "abort":
            records[-1] = records[-1].replace(finish_reason="error", stop_reason=type(score).__name__)
        return records, Failure(episode_id, group_id, task.id, stage, explorer.retries + 1, error, trace)

    async def _try(self, attempt: Callable[[], Awaitable[Score]]) -> Score | Exception:
        tries = 0
        while True:
            try:
                return await attempt()
            except Exception as error:
                if (tries := tries + 1) > self._config.explorer.retries:
                    return error
            await asyncio.sleep(0.05 * 2 ** min(tries, 8))


def _score(result: Any) -> Score:
    """A number, None, or named parts whose sum is the reward."""
    if not isinstance(result, Mapping):
        return None if result is None else finite("the reward", result), {}
    parts = {
        str(name): None if part is None else finite(f"the reward's part {name}", part) for name, part in result.items()
    }
    judged = [part for part in parts.values() if part is not None]
    return finite("the reward", sum(judged)) if judged else None, {"rewards": parts}
