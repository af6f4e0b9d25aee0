"""A run's tasks: which sets it has, and which task each task number stands for."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbook.config.schema import Config, ExplorerConfig, TaskSet
from rollbook.data.dataset import TaskDataset
from rollbook.errors import ConfigError
from rollbook.experience import Task

CYCLE = 10_000  # draws after which the order of the sets repeats


class TaskSampler:
    """The sets take turns in proportion to their weights, and each starts again when it is used up."""

    def __init__(self, sets: Sequence[TaskDataset], shuffle: bool = False, seed: int = 0) -> None:
        self.sets, self._shuffle, self._seed = sets, shuffle, seed
        total = sum(each.settings.weight for each in sets)
        self._quotas = [max(1, round(CYCLE * each.settings.weight / total)) for each in sets]
        turns = [((draw + 0.5) / quota, at, draw) for at, quota in enumerate(self._quotas) for draw in range(quota)]
        self._cycle = [(at, draw) for _, at, draw in sorted(turns)]
        self._order = functools.lru_cache(2 * len(sets))(self._shuffled)

    def __len__(self) -> int:
        """Tasks an epoch."""
        return sum(map(len, self.sets))

    def task(self, number: int) -> tuple[Task, str]:
        """The task, and its group's id."""
        cycles, position = divmod(number, len(self._cycle))
        at, draw = self._cycle[position]
        epoch, row = divmod(cycles * self._quotas[at] + draw, len(self.sets[at]))
        task = self.sets[at][self._order(at, epoch)[row] if self._shuffle else row]
        return task, f"{task.id}:{epoch}"

    def _shuffled(self, at: int, epoch: int) -> np.ndarray:
        name = zlib.crc32(self.sets[at].settings.name.encode())
        return np.random.default_rng([self._seed, name, epoch]).permutation(len(self.sets[at]))


@dataclass(frozen=True)
class RunDatasets:
    train: TaskSampler
    eval: Sequence[TaskDataset]

    @classmethod
    def read(cls, config: Config) -> "RunDatasets":
        if not config.train_sets():
            raise ConfigError("'tasks.path' is required: it names the tasks, or the examples to learn from.")
        train = [_read(task_set, config, config.explorer) for task_set in config.train_sets()]
        return cls(TaskSampler(train, config.tasks.shuffle, config.seed), read_eval_datasets(config))

    def __iter__(self) -> Iterator[TaskDataset]:
        return itertools.chain(self.train.sets, self.eval)

    def pinned(self) -> dict[str, str]:
        keys = {"train": "tasks.path", "eval": "tasks.eval_path"}
        fingerprints = {each.settings.name: each.fingerprint for each in self}
        return {keys.get(name, f"the set {name}"): fingerprint for name, fingerprint in fingerprints.items()}


def read_datasets_for(role: str, config: Config) -> RunDatasets | None:
    """What one side reads. The trainer reads written examples only: its dataset, or `trainer.expert`."""
    if role == "explorer":
        return RunDatasets.read(config)
    if config.purpose != "rollouts":
        return (
            RunDatasets.read(config)
            if config.train_sets()
            else RunDatasets(TaskSampler([]), read_eval_datasets(config))
        )
    if not (expert := config.trainer.expert):
        return None
    return RunDatasets(TaskSampler([TaskDataset(expert.as_set(), "sft")], config.tasks.shuffle, config.seed), [])


def read_eval_datasets(config: Config) -> list[TaskDataset]:
    return [_read(task_set, config, config.evaluator()) for task_set in config.eval_sets()]


def _read(task_set: TaskSet, config: Config, explorer: ExplorerConfig) -> TaskDataset:
    explorer = explorer.for_set(task_set)
    uses_math_reward = config.purpose == "rollouts" and any(spec["name"] == "math" for spec, _ in explorer.rewards())
    return TaskDataset(task_set, config.purpose, explorer.workflow, uses_math_reward)
