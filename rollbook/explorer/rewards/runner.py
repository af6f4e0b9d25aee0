"""Run the configured rewards on finished episodes: one reply or one group at a time, here or in worker processes.

Find out whether a batch reward scores a response by comparing it with the others in its group.

The mean of a rank or a majority vote is much the same for any model, and a response that is alone always wins. So
such a reward says nothing in an evaluation. Other batch rewards, such as most of TRL's, only score several at once.
"""

import asyncio
import dataclasses
import functools
import inspect
import itertools
import json
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rollbook import plugins
from rollbook.config.schema import Config, RewardOptions
from rollbook.experience import TOKEN_ARRAYS, Task, source_of
from rollbook.explorer.episode import Episode, RewardComponents, to_components
from rollbook.utils.concurrency import PermanentFailure, call_user_code, in_thread, with_retries
from rollbook.utils.rounding import same_reward
from rollbook.utils.subprocess_worker import RAY_ADDRESS, SubprocessWorker

PROBED_TASKS = 3
RIVALS = 3  # responses to other tasks, which stand in for different answers
ROUNDS = 12  # A shift must recur this often, so that a reward with sampling noise is not mistaken for a ranking.
LEAST_SHIFT = 0.1  # of the largest score; batching changes a bfloat16 reward model's scores by less


async def is_relative(judge: "RewardRunner", finished: Sequence[tuple[Task, Episode]]) -> bool:
    """Score a few finished episodes alone and in a group, and see whether the company changes a score."""
    distinct = list({episode.records[-1].response: (task, episode) for task, episode in finished}.values())
    for task, episode in distinct[:PROBED_TASKS]:
        rivals = [other for _, other in distinct[: RIVALS + 1] if other is not episode][:RIVALS]
        groups = [[episode, _repeated(episode), *rivals]]
        if task.answer is not None:  # Responses that are all wrong tie under a ranking by correctness.
            groups += [[episode, _saying(episode, text)] for text in (str(task.answer), f"\\boxed{{{task.answer}}}")]
        for group in groups:
            if await _scores_shift(judge, task, group):
                return True
    return False


async def _scores_shift(judge: "RewardRunner", task: Task, episodes: list[Episode]) -> bool:
    recurring: set[tuple[int, int]] | None = None
    for _ in range(ROUNDS):
        # The first episode comes twice, so that a vote has a majority.
        groups = [[*episodes, episodes[0]], *([episode] for episode in episodes)]
        together, *singles = await asyncio.gather(*(judge.totals(task, group) for group in groups))
        shifts = _shifts([single[0] for single in singles], together[:-1])
        if not (recurring := shifts if recurring is None else recurring & shifts):
            return False
    return True


def _shifts(alone: Sequence[float | None], together: Sequence[float | None]) -> set[tuple[int, int]]:
    """The position and the direction of each change. A score that exists only in a group has the direction 0."""
    slack = LEAST_SHIFT * max((abs(score) for score in (*alone, *together) if score is not None), default=0)
    return {
        (position, 0 if before is None else int(np.sign(after - before)))
        for position, (before, after) in enumerate(zip(alone, together, strict=True))
        if after is not None and not same_reward(before, after, slack)
    }


def _repeated(episode: Episode) -> Episode:
    """The episode with its last response said twice, as a rival that differs in length."""
    last = episode.records[-1]
    positions = np.concatenate([np.arange(len(last.tokens)), np.flatnonzero(last.action_mask)])
    arrays = {name: array[positions] for name in TOKEN_ARRAYS if (array := getattr(last, name)) is not None}
    return _saying(episode, f"{last.response}\n{last.response}", **arrays)


def _saying(episode: Episode, response: str, **arrays: Any) -> Episode:
    *earlier, last = episode.records
    messages = [*episode.messages[:-1], {"role": "assistant", "content": response}]
    return dataclasses.replace(
        episode, records=[*earlier, last.replace(response=response, **arrays)], messages=messages
    )


class RewardManager:
    """The rewards of each set of tasks: its own, or else `evaluation.reward` if it is held out, or the explorer's."""

    def __init__(self, config: Config) -> None:
        explorers = {"": config.explorer} | {
            tasks.name: config.explorer.for_set(tasks) for tasks in config.train_sets()
        }
        explorers |= {tasks.name: config.evaluator().for_set(tasks) for tasks in config.eval_sets()}
        build = functools.cache(
            lambda spec, options: RewardRunner(json.loads(spec), options, config)
        )  # Sets share a reward.
        self._by_set = {
            name: [build(json.dumps(spec), options) for spec, options in explorer.rewards()]
            for name, explorer in explorers.items()
        }
        plain_sets = (tasks.name for tasks in config.eval_sets() if tasks.reward is None and tasks.workflow is None)
        self._overruled = set() if config.evaluation.reward is None else set(plain_sets)

    def of(self, task: Task) -> list["RewardRunner"]:
        return self._by_set.get(_set_name(task), self._by_set[""])

    def overrule_workflow(self, task: Task) -> bool:
        """Whether `evaluation.reward` also takes the place of a reward that the task's workflow returns."""
        return _set_name(task) in self._overruled

    async def score(
        self, task: Task, episodes: Sequence[Episode], batch: bool, left_out: Collection["RewardRunner"] = ()
    ) -> None:
        """Run the rewards that take a whole group, or those that take one response. Those `left_out` give None."""
        for judge, episode in itertools.product(left_out, episodes):
            episode.scores[judge.name] = 1.0, {None: None}
        judges = [judge for judge in self.of(task) if judge.batch == batch and judge not in left_out]
        calls = [episodes] if batch else [[episode] for episode in episodes]
        await asyncio.gather(*(judge.score(task, members) for judge in judges for members in calls if members))


class RewardRunner:
    def __init__(self, spec: plugins.Spec, options: RewardOptions, config: Config) -> None:
        explorer, spec = config.explorer, plugins.adapt_reward(spec, options.batch)
        self._spec, self._weight, self._explorer = json.dumps(spec), options.weight, explorer
        target, _ = plugins.check("reward", spec)
        self.name = options.part or ""
        self.batch: bool = getattr(target, "batch", False) if options.batch is None else options.batch
        self.batch |= plugins.split("reward", spec)[0] == "trl"  # TRL's functions take nothing but batches.
        self.relative = False  # whether an evaluation has found that it ranks the responses within a group
        declared = inspect.signature(target.__call__ if inspect.isclass(target) else target).parameters
        self._extras = [name for name in plugins.SUPPLIED["reward"] if name in declared]
        self._timeout = explorer.timeout if getattr(target, "own_timeout", False) else explorer.reward_timeout
        self._function = None if options.workers else plugins.build("reward", spec)
        self._hosts: asyncio.Queue[Any] = asyncio.Queue()
        for _ in range(options.workers):
            self._hosts.put_nowait(_new_host(config))
        self._slots = asyncio.Semaphore(getattr(self._function, "concurrency", None) or explorer.concurrency)

    async def score(self, task: Task, episodes: Sequence[Episode]) -> None:
        """Give each episode this judge's score, or its failure. A judge of single replies gets one episode."""
        results = await with_retries(lambda: self._ask(task, episodes), self._explorer.retries)
        for position, episode in enumerate(episodes):
            if isinstance(results, Exception):
                episode.error = episode.error or ("reward", results)
            else:
                episode.scores[self.name] = self._weight, results[position]

    async def totals(self, task: Task, episodes: Sequence[Episode]) -> list[float | None]:
        """Try the reward once, and leave the episodes unchanged. The total is None where it declines or fails."""
        results = await with_retries(lambda: self._ask(task, episodes), retries=0)
        if isinstance(results, Exception):
            return [None] * len(episodes)
        values = ([value for value in parts.values() if value is not None] for parts in results)
        return [sum(scores) if scores else None for scores in values]

    async def _ask(self, task: Task, episodes: Sequence[Episode]) -> list[RewardComponents]:
        given: dict[str, Any] = {name: [getattr(episode, name).copy() for episode in episodes] for name in self._extras}
        given["responses"] = [episode.response for episode in episodes]
        given = given if self.batch else {name: values[0] for name, values in given.items()}
        result = await self._call((given.pop("responses"), task), given)
        if self.batch and (not hasattr(result, "__len__") or isinstance(result, dict) or len(result) != len(episodes)):
            raise ValueError(f"a batch reward must return a list of {len(episodes)} scores, not {result!r:.80}")
        return [to_components(each) for each in (result if self.batch else [result])]

    async def _call(self, arguments: tuple[Any, ...], extras: dict[str, Any]) -> Any:
        """Time spent in the queue, or starting a worker, does not count against the reward."""
        if self._function:
            async with self._slots:
                return await call_user_code(
                    functools.partial(self._function, **extras), *arguments, timeout=self._timeout
                )
        host = await self._hosts.get()
        try:
            await in_thread(lambda: host.run(self._explorer.timeout, _start_in_worker, self._spec))
            result = await in_thread(lambda: host.run(self._timeout, _judge_in_worker, self._spec, arguments, extras))
        finally:
            self._hosts.put_nowait(host)
        if isinstance(result, PermanentFailure):
            raise result
        return result


def _set_name(task: Task) -> str:
    return source_of(task) or ""


def _new_host(config: Config) -> Any:
    if RAY_ADDRESS not in os.environ:
        return SubprocessWorker()
    from rollbook.explorer.rewards.ray_worker import RayWorker

    return RayWorker(config)


@functools.cache
def _built(spec: str) -> tuple[Any, asyncio.Runner]:
    return plugins.build("reward", json.loads(spec)), asyncio.Runner()


def _start_in_worker(spec: str) -> None:
    _built(spec)


def _judge_in_worker(spec: str, arguments: tuple[Any, ...], extras: dict[str, Any]) -> Any:
    function, runner = _built(spec)
    try:
        result = function(*arguments, **extras)
        return runner.run(result) if inspect.iscoroutine(result) else result
    except PermanentFailure as failure:  # It is returned, because a raised exception loses its class on the way.
        return failure
