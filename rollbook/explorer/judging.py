"""Run the configured rewards on finished episodes: one reply or one group at a time, here or in worker processes."""

import asyncio
import functools
import inspect
import json
import os
from collections.abc import Sequence
from typing import Any

from rollbook import plugins
from rollbook.calling import call, in_thread
from rollbook.config.sections import Config, Judging
from rollbook.explorer.episode import Episode, Parts, parts_of, retried
from rollbook.hosting import RAY_ADDRESS, Host
from rollbook.task import Task


class Judges:
    """Those of each set of tasks: its own, or else the explorer's."""

    def __init__(self, config: Config) -> None:
        sets = (each for each in (*config.tasks.sources, *config.evaluation.sets) if each.reward is not None)
        explorers = {"": config.explorer} | {each.name: config.explorer.for_set(each) for each in sets}
        self._by_set = {name: [Judge(*judge, config) for judge in own.judges()] for name, own in explorers.items()}

    async def score(self, task: Task, episodes: Sequence[Episode], batch: bool) -> None:
        """With those that take a whole group, or with those that take one reply."""
        judges = self._by_set.get(task.id.partition(":")[0], self._by_set[""])
        parts = [episodes] if batch else [[episode] for episode in episodes]
        await asyncio.gather(
            *(each.score(task, part) for each in judges if each.batch == batch for part in parts if part)
        )


class Judge:
    def __init__(self, spec: plugins.Spec, options: Judging, config: Config) -> None:
        explorer = config.explorer
        self._spec, self._options, self._explorer = json.dumps(spec), options, explorer
        target, _ = plugins.check("reward", spec)
        self.batch: bool = getattr(target, "batch", False) if options.batch is None else options.batch
        declared = inspect.signature(target.__call__ if inspect.isclass(target) else target).parameters
        self._extras = [name for name in plugins.SUPPLIED["reward"] if name in declared]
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
                episode.scores[self._options.part or ""] = self._options.weight, results[position]

    async def _ask(self, task: Task, episodes: Sequence[Episode]) -> list[Parts]:
        given: dict[str, Any] = {name: [getattr(episode, name).copy() for episode in episodes] for name in self._extras}
        given["responses"] = [episode.records[-1].response for episode in episodes]
        given = given if self.batch else {name: values[0] for name, values in given.items()}
        result = await self._call((given.pop("responses"), task), given)
        if self.batch and (not hasattr(result, "__len__") or isinstance(result, dict) or len(result) != len(episodes)):
            raise ValueError(f"a batch reward must return a list of {len(episodes)} scores, not {result!r:.80}")
        return [parts_of(each) for each in (result if self.batch else [result])]

    async def _call(self, arguments: tuple[Any, ...], extras: dict[str, Any]) -> Any:
        """Time spent in the queue, or starting a worker, does not count against the reward."""
        timeout = self._explorer.reward_timeout
        if self._function:
            async with self._slots:
                return await call(functools.partial(self._function, **extras), *arguments, timeout=timeout)
        host = await self._hosts.get()
        try:
            await in_thread(lambda: host.run(self._explorer.timeout, _start_in_worker, self._spec))
            return await in_thread(lambda: host.run(timeout, _judge_in_worker, self._spec, arguments, extras))
        finally:
            self._hosts.put_nowait(host)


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
    result = function(*arguments, **extras)
    return runner.run(result) if inspect.iscoroutine(result) else result
