"""Run the configured rewards on finished episodes: one reply or one group at a time, here or in worker processes."""

import asyncio
import functools
import inspect
import itertools
import json
import os
from collections.abc import Collection, Sequence
from typing import Any

from rollbook import plugins
from rollbook.calling import call, in_thread
from rollbook.config.sections import Config, Judging
from rollbook.explorer.episode import Episode, Parts, parts_of
from rollbook.explorer.retrying import PermanentFailure, retried
from rollbook.hosting import RAY_ADDRESS, Host
from rollbook.task import Task


class Judges:
    """The rewards of each set of tasks: its own, or else `evaluation.reward` if it is held out, or the explorer's."""

    def __init__(self, config: Config) -> None:
        explorers = {"": config.explorer} | {
            tasks.name: config.explorer.for_set(tasks) for tasks in config.train_sets()
        }
        explorers |= {tasks.name: config.evaluator().for_set(tasks) for tasks in config.eval_sets()}
        build = functools.cache(lambda spec, options: Judge(json.loads(spec), options, config))  # Sets share a reward.
        self._by_set = {
            name: [build(json.dumps(spec), options) for spec, options in explorer.judges()]
            for name, explorer in explorers.items()
        }
        plain_sets = (tasks.name for tasks in config.eval_sets() if tasks.reward is None and tasks.workflow is None)
        self._overruled = set() if config.evaluation.reward is None else set(plain_sets)

    def of(self, task: Task) -> list["Judge"]:
        return self._by_set.get(_set_name(task), self._by_set[""])

    def overrule_workflow(self, task: Task) -> bool:
        """Whether `evaluation.reward` also takes the place of a reward that the task's workflow returns."""
        return _set_name(task) in self._overruled

    async def score(
        self, task: Task, episodes: Sequence[Episode], batch: bool, left_out: Collection["Judge"] = ()
    ) -> None:
        """Run the rewards that take a whole group, or those that take one response. Those `left_out` give None."""
        for judge, episode in itertools.product(left_out, episodes):
            episode.scores[judge.name] = 1.0, {None: None}
        judges = [judge for judge in self.of(task) if judge.batch == batch and judge not in left_out]
        calls = [episodes] if batch else [[episode] for episode in episodes]
        await asyncio.gather(*(judge.score(task, members) for judge in judges for members in calls if members))


class Judge:
    def __init__(self, spec: plugins.Spec, options: Judging, config: Config) -> None:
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
        results = await retried(lambda: self._ask(task, episodes), self._explorer.retries)
        for position, episode in enumerate(episodes):
            if isinstance(results, Exception):
                episode.error = episode.error or ("reward", results)
            else:
                episode.scores[self.name] = self._weight, results[position]

    async def totals(self, task: Task, episodes: Sequence[Episode]) -> list[float | None]:
        """Try the reward once, and leave the episodes unchanged. The total is None where it declines or fails."""
        results = await retried(lambda: self._ask(task, episodes), retries=0)
        if isinstance(results, Exception):
            return [None] * len(episodes)
        values = ([value for value in parts.values() if value is not None] for parts in results)
        return [sum(scores) if scores else None for scores in values]

    async def _ask(self, task: Task, episodes: Sequence[Episode]) -> list[Parts]:
        given: dict[str, Any] = {name: [getattr(episode, name).copy() for episode in episodes] for name in self._extras}
        given["responses"] = [episode.response for episode in episodes]
        given = given if self.batch else {name: values[0] for name, values in given.items()}
        result = await self._call((given.pop("responses"), task), given)
        if self.batch and (not hasattr(result, "__len__") or isinstance(result, dict) or len(result) != len(episodes)):
            raise ValueError(f"a batch reward must return a list of {len(episodes)} scores, not {result!r:.80}")
        return [parts_of(each) for each in (result if self.batch else [result])]

    async def _call(self, arguments: tuple[Any, ...], extras: dict[str, Any]) -> Any:
        """Time spent in the queue, or starting a worker, does not count against the reward."""
        if self._function:
            async with self._slots:
                return await call(functools.partial(self._function, **extras), *arguments, timeout=self._timeout)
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
    return task.id.partition(":")[0]


def _new_host(config: Config) -> Any:
    if RAY_ADDRESS not in os.environ:
        return Host()
    from rollbook.explorer.ray_host import RayHost

    return RayHost(config)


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
