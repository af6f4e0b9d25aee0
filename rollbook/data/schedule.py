"""A run's tasks: which sets it has, and which task each task number stands for."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbook.config.sections import Config, Explorer
from rollbook.config.task_sets import TaskSet
from rollbook.data.tasks import Tasks
from rollbook.errors import ConfigError
from rollbook.task import Task

CYCLE = 10_000  # draws after which the order of the sets repeats


class Schedule:
    """The sets take turns in proportion to their weights, and each starts again when it is used up."""

    def __init__(self, sets: Sequence[Tasks], shuffle: bool = False, seed: int = 0) -> None:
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
class RunTasks:
    train: Schedule
    eval: Sequence[Tasks]

    @classmethod
    def read(cls, config: Config) -> "RunTasks":
        if not config.train_sets():
            raise ConfigError("'tasks.path' is required: it names the tasks, or the examples to learn from.")
        train = [_read(task_set, config, config.explorer) for task_set in config.train_sets()]
        return cls(Schedule(train, config.tasks.shuffle, config.seed), read_held_out(config))

    def __iter__(self) -> Iterator[Tasks]:
        return itertools.chain(self.train.sets, self.eval)

    def pinned(self) -> dict[str, str]:
        keys = {"train": "tasks.path", "eval": "tasks.eval_path"}
        fingerprints = {each.settings.name: each.fingerprint for each in self}
        return {keys.get(name, f"the set {name}"): fingerprint for name, fingerprint in fingerprints.items()}


def read_for(role: str, config: Config) -> RunTasks | None:
    """What one side reads. The trainer reads written examples only: its dataset, or `trainer.expert`."""
    if role == "explorer":
        return RunTasks.read(config)
    if config.purpose != "rollouts":
        return RunTasks.read(config) if config.train_sets() else RunTasks(Schedule([]), read_held_out(config))
    if not (expert := config.trainer.expert):
        return None
    return RunTasks(Schedule([Tasks(expert.as_set(), "sft")], config.tasks.shuffle, config.seed), [])


def read_held_out(config: Config) -> list[Tasks]:
    return [_read(task_set, config, config.evaluator()) for task_set in config.eval_sets()]


def _read(task_set: TaskSet, config: Config, explorer: Explorer) -> Tasks:
    explorer = explorer.for_set(task_set)
    uses_math_reward = config.purpose == "rollouts" and any(spec["name"] == "math" for spec, _ in explorer.judges())
    return Tasks(task_set, config.purpose, explorer.workflow, uses_math_reward)
