"""Run the configured rewards on finished episodes, per response or per group, in this process or in reward workers."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import itertools
import json
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rollbook import plugins
from rollbook.config.schema import Config, RewardOptions
from rollbook.experience import TOKEN_ARRAYS, Task, source_of
from rollbook.explorer.episode import FINAL_RESPONSE, Episode, RewardComponents, to_components
from rollbook.utils.concurrency import PermanentFailure, call_user_code, in_thread, with_retries
from rollbook.utils.rounding import same_reward
from rollbook.utils.subprocess_worker import RAY_ADDRESS_VARIABLE, ProcessWorker, SubprocessWorker

# These constants belong to `is_relative`.
PROBED_TASKS = 3
PROBE_RIVALS = 3  # responses to other tasks, which stand in for different answers
PROBE_ROUNDS = 12  # A shift must recur this often, so that a reward with sampling noise is not mistaken for a ranking.
MIN_SHIFT = 0.1  # It is a fraction of the largest score. Batching changes a bfloat16 reward model's scores by less.


class RewardRunner:
    """Calls one configured reward, with its timeout, retries and concurrency limit."""

    def __init__(self, spec: plugins.Spec, options: RewardOptions, config: Config) -> None:
        spec = plugins.adapt_reward(spec, options.batch)
        target, _ = plugins.check("reward", spec)
        self._explorer = explorer = config.explorer
        self._spec_json = json.dumps(spec)
        self._weight = options.weight
        self.name = options.part or ""
        self.batch: bool = getattr(target, "batch", False) if options.batch is None else options.batch
        self.batch |= plugins.split("reward", spec)[0] == "trl"  # TRL's functions take nothing but batches.
        self.relative = False  # Evaluation sets this when it finds that the reward ranks responses within a group.
        parameters = inspect.signature(target.__call__ if inspect.isclass(target) else target).parameters
        self._extra_names = [name for name in plugins.SUPPLIED["reward"] if name in parameters]
        self._timeout = explorer.timeout if getattr(target, "own_timeout", False) else explorer.reward_timeout
        self._function = None if options.workers else plugins.build("reward", spec)
        self._slots = asyncio.Semaphore(getattr(self._function, "concurrency", None) or explorer.concurrency)
        self._idle_workers: asyncio.Queue[ProcessWorker] = asyncio.Queue()
        for _ in range(options.workers):
            self._idle_workers.put_nowait(_new_worker(config))

    async def score(self, task: Task, episodes: Sequence[Episode]) -> None:
        """Add this reward's score, or its error, to each episode. Unless it is a batch reward, pass one episode."""
        results = await with_retries(lambda: self._compute(task, episodes), self._explorer.retries)
        for index, episode in enumerate(episodes):
            if not isinstance(results, Exception):
                episode.scores[self.name] = self._weight, results[index]
            elif episode.error is None:
                episode.error, episode.error_stage = results, "reward"

    async def probe(self, task: Task, episodes: Sequence[Episode]) -> list[float | None]:
        """Return each episode's score without storing it or retrying. It is None if the reward declines or fails."""
        results = await with_retries(lambda: self._compute(task, episodes), retries=0)
        if isinstance(results, Exception):
            return [None] * len(episodes)
        values_by_episode = ([value for value in components.values() if value is not None] for components in results)
        return [sum(values) if values else None for values in values_by_episode]

    async def _compute(self, task: Task, episodes: Sequence[Episode]) -> list[RewardComponents]:
        if not self.batch:
            [episode] = episodes
            extras = {name: copy.copy(getattr(episode, name)) for name in self._extra_names}
            return [to_components(await self._call((episode.response, task), extras))]
        extras = {name: [copy.copy(getattr(episode, name)) for episode in episodes] for name in self._extra_names}
        scores = await self._call(([episode.response for episode in episodes], task), extras)
        if not hasattr(scores, "__len__") or isinstance(scores, dict) or len(scores) != len(episodes):
            raise ValueError(f"a batch reward must return a list of {len(episodes)} scores, not {scores!r:.80}")
        return [to_components(score) for score in scores]

    async def _call(self, arguments: tuple[object, Task], extras: dict[str, object]) -> Any:
        """Call the reward. Time spent waiting for a slot or starting a worker does not count toward its timeout."""
        if self._function:
            function = functools.partial(self._function, **extras)
            async with self._slots:
                return await call_user_code(function, *arguments, timeout=self._timeout)
        worker = await self._idle_workers.get()
        try:
            await in_thread(lambda: worker.run(self._explorer.timeout, _start_in_worker, self._spec_json))
            result = await in_thread(
                lambda: worker.run(self._timeout, _call_in_worker, self._spec_json, arguments, extras)
            )
        finally:
            self._idle_workers.put_nowait(worker)
        if isinstance(result, PermanentFailure):
            raise result
        return result


class RewardManager:
    """Holds each dataset's rewards: its own, or else `evaluation.reward` if it is held out, or `explorer.reward`."""

    def __init__(self, config: Config) -> None:
        @functools.cache  # Datasets that configure the same reward share one runner.
        def build(spec_json: str, options: RewardOptions) -> RewardRunner:
            return RewardRunner(json.loads(spec_json), options, config)

        self._default = [build(json.dumps(spec), options) for spec, options in config.explorer.rewards()]
        self._by_dataset: dict[str | None, list[RewardRunner]] = {}
        for defaults, datasets in ((config.explorer, config.train_sets()), (config.evaluator(), config.eval_sets())):
            for dataset in datasets:
                rewards = defaults.for_set(dataset).rewards()
                self._by_dataset[dataset.name] = [build(json.dumps(spec), options) for spec, options in rewards]
        self._overriding_datasets = {
            dataset.name
            for dataset in config.eval_sets()
            if config.evaluation.reward is not None and dataset.reward is None and dataset.workflow is None
        }

    def for_task(self, task: Task) -> list[RewardRunner]:
        return self._by_dataset.get(source_of(task), self._default)

    def overrides_workflow(self, task: Task) -> bool:
        """Return whether `evaluation.reward` also replaces a reward that the task's workflow returns."""
        return source_of(task) in self._overriding_datasets

    async def score(
        self, task: Task, episodes: Sequence[Episode], batch: bool, excluded: Collection[RewardRunner] = ()
    ) -> None:
        """Run either the batch rewards or the per-response rewards. The `excluded` ones score None."""
        for reward, episode in itertools.product(excluded, episodes):
            episode.scores[reward.name] = 1.0, {None: None}
        rewards = [reward for reward in self.for_task(task) if reward.batch == batch and reward not in excluded]
        calls = [episodes] if batch else [[episode] for episode in episodes]
        await asyncio.gather(*(reward.score(task, members) for reward in rewards for members in calls if members))


def _new_worker(config: Config) -> ProcessWorker:
    if RAY_ADDRESS_VARIABLE not in os.environ:
        return SubprocessWorker()
    from rollbook.explorer.rewards.ray_worker import RayWorker

    return RayWorker(config)


@functools.cache
def _build_in_worker(spec_json: str) -> tuple[Callable[..., object], asyncio.Runner]:
    return plugins.build("reward", json.loads(spec_json)), asyncio.Runner()


def _start_in_worker(spec_json: str) -> None:
    _build_in_worker(spec_json)


def _call_in_worker(spec_json: str, arguments: tuple[object, Task], extras: dict[str, object]) -> object:
    function, async_runner = _build_in_worker(spec_json)
    try:
        result = function(*arguments, **extras)
        return async_runner.run(result) if inspect.iscoroutine(result) else result
    except PermanentFailure as failure:  # It is returned, because a raised exception loses its class on the way.
        return failure


async def is_relative(reward: RewardRunner, finished: Sequence[tuple[Task, Episode]]) -> bool:
    """Return whether a batch reward ranks responses, by scoring a few finished episodes both alone and in a group.

    The mean of a rank or a majority vote is much the same for any model, and a response that is alone always wins. So
    such a reward says nothing in an evaluation. Other batch rewards, such as most of TRL's, only score several at once.
    """
    distinct = list({episode.response: (task, episode) for task, episode in finished}.values())
    for task, episode in distinct[:PROBED_TASKS]:
        rivals = [other for _, other in distinct[: PROBE_RIVALS + 1] if other is not episode][:PROBE_RIVALS]
        groups = [[episode, _with_doubled_response(episode), *rivals]]
        if task.answer is not None:  # Responses that are all wrong tie under a ranking by correctness.
            for answer in (str(task.answer), f"\\boxed{{{task.answer}}}"):
                groups.append([episode, _with_response(episode, answer)])
        for group in groups:
            if await _group_shifts_scores(reward, task, group):
                return True
    return False


async def _group_shifts_scores(reward: RewardRunner, task: Task, episodes: list[Episode]) -> bool:
    """Return whether being scored in a group moves some episode's score in the same direction in every round."""
    recurring: set[tuple[int, int]] | None = None
    groups = [[*episodes, episodes[0]]]  # The first episode comes twice, so that a vote has a majority.
    groups += [[episode] for episode in episodes]
    for _ in range(PROBE_ROUNDS):
        together, *alone = await asyncio.gather(*(reward.probe(task, group) for group in groups))
        shifts = _shifts([score for [score] in alone], together[:-1])
        recurring = shifts if recurring is None else recurring & shifts
        if not recurring:
            return False
    return True


def _shifts(alone: Sequence[float | None], together: Sequence[float | None]) -> set[tuple[int, int]]:
    """Return the index and direction of each changed score. A score that exists only in a group has direction 0."""
    tolerance = MIN_SHIFT * max((abs(score) for score in (*alone, *together) if score is not None), default=0)
    return {
        (index, 0 if before is None else int(np.sign(after - before)))
        for index, (before, after) in enumerate(zip(alone, together, strict=True))
        if after is not None and not same_reward(before, after, tolerance)
    }


def _with_doubled_response(episode: Episode) -> Episode:
    """Return a copy of the episode whose last response is said twice, as a rival that differs in length."""
    last = episode.records[-1]
    response = last.info.get(FINAL_RESPONSE, last.response)
    positions = np.concatenate([np.arange(len(last.tokens)), np.flatnonzero(last.action_mask)])
    arrays = {name: array[positions] for name in TOKEN_ARRAYS if (array := getattr(last, name)) is not None}
    return _with_response(episode, f"{response}\n{response}", **arrays)


def _with_response(episode: Episode, response: str, **arrays: np.ndarray) -> Episode:
    *earlier, last = episode.records
    info = {key: value for key, value in last.info.items() if key != FINAL_RESPONSE}
    records = [*earlier, last.replace(response=response, info=info, **arrays)]
    messages = [*episode.messages[:-1], {"role": "assistant", "content": response}]
    return dataclasses.replace(episode, records=records, messages=messages)
