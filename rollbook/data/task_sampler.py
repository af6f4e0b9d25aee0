"""Loads a run's datasets, and maps each task number to a task."""

import functools
import hashlib
import itertools
import json
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from rollbook import plugins
from rollbook.config.schema import Config, DataKind, ExplorerConfig, TaskSet
from rollbook.data.dataset import TaskDataset, column_value
from rollbook.errors import ConfigError, suggest
from rollbook.experience import Task

CYCLE_DRAWS = 10_000  # The order in which datasets are interleaved repeats after about this many draws.


class TaskSampler:
    """Interleaves datasets in proportion to their weights. Each dataset starts a new epoch when it runs out."""

    def __init__(self, datasets: Sequence[TaskDataset], shuffle: bool = False, seed: int = 0) -> None:
        self.datasets, self._shuffle, self._seed = datasets, shuffle, seed
        total_weight = sum(dataset.settings.weight for dataset in datasets)
        self._quotas = [max(1, round(CYCLE_DRAWS * dataset.settings.weight / total_weight)) for dataset in datasets]
        # Each dataset's draws are spread evenly over the cycle. An entry is (dataset index, number of its draw).
        self._cycle = [(index, draw) for index, quota in enumerate(self._quotas) for draw in range(quota)]
        self._cycle.sort(key=lambda entry: (entry[1] + 0.5) / self._quotas[entry[0]])
        self._cached_permutation = functools.lru_cache(2 * len(datasets))(_permutation)

    def __len__(self) -> int:
        """Return the number of tasks in one epoch."""
        return sum(map(len, self.datasets))

    def task(self, number: int) -> tuple[Task, str]:
        """Return the task with this number, and the id of the group that its rollouts form."""
        cycles, position = divmod(number, len(self._cycle))
        index, draw = self._cycle[position]
        dataset = self.datasets[index]
        epoch, row = divmod(cycles * self._quotas[index] + draw, len(dataset))
        if self._shuffle:
            row = self._cached_permutation(self._seed, dataset.settings.name, epoch, len(dataset))[row]
        task = dataset[row]
        return task, f"{task.id}:{epoch}"

    def candidates(self, number: int, count: int, rng: np.random.Generator) -> list[Task]:
        """Return up to `count` different random tasks, from the dataset whose turn this number is."""
        dataset = self.datasets[self._cycle[number % len(self._cycle)][0]]
        return [dataset[row] for row in rng.choice(len(dataset), min(count, len(dataset)), replace=False)]

    def by_id(self, task_id: str) -> Task:
        name, _, row = task_id.rpartition(":")
        task: Task = next(dataset for dataset in self.datasets if dataset.settings.name == name)[int(row)]
        return task


def _permutation(seed: int, dataset_name: str, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, zlib.crc32(dataset_name.encode()), epoch]).permutation(size)


class DatasetLoader:
    """Checks each dataset once. With a folder, it first looks there for what the run's launcher has checked."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._loaded: dict[str, TaskDataset] = {}  # by a file name that is the hash of all that the check depends on

    def load(
        self, task_set: TaskSet, purpose: DataKind, workflow: plugins.Spec = "single_turn", uses_math: bool = False
    ) -> TaskDataset:
        arguments = [task_set.model_dump(mode="json"), purpose, plugins.split("workflow", workflow)[0], uses_math]
        name = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:16]
        if name not in self._loaded:
            saved = self._folder / name if self._folder and (self._folder / name).exists() else None
            self._loaded[name] = TaskDataset(task_set, purpose, workflow, uses_math, saved)
        return self._loaded[name]

    @contextmanager
    def hand_over(self, folder: Path) -> Iterator[None]:
        """Move the checked datasets into `folder`, and keep them there for the workers until the block ends."""
        try:
            folder.mkdir(exist_ok=True)
            while self._loaded:
                name, dataset = self._loaded.popitem()
                dataset.save(folder / name)
                del dataset  # This frees its temporary file.
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class RunDatasets:
    train: TaskSampler
    eval: Sequence[TaskDataset]

    @classmethod
    def read(cls, config: Config, loader: DatasetLoader | None = None) -> Self:
        if not config.train_sets():
            raise ConfigError("'tasks.path' is required: it names the tasks, or the examples to learn from.")
        datasets = [_read_dataset(task_set, config, config.explorer, loader) for task_set in config.train_sets()]
        _check_cohort_column(config, datasets)
        held_out = read_eval_datasets(config, loader)
        _check_workflow_columns([*datasets, *held_out])
        return cls(TaskSampler(datasets, config.tasks.shuffle, config.seed), held_out)

    def __iter__(self) -> Iterator[TaskDataset]:
        return itertools.chain(self.train.datasets, self.eval)

    def fingerprints(self) -> dict[str, str]:
        """Return each dataset's fingerprint, under the key that a resume reports if the dataset has changed."""
        keys = {"train": "tasks.path", "eval": "tasks.eval_path"}
        fingerprints = {dataset.settings.name: dataset.fingerprint for dataset in self}
        return {keys.get(name, f"the set {name}"): fingerprint for name, fingerprint in fingerprints.items()}


def read_datasets_for(role: str, config: Config, loader: DatasetLoader) -> RunDatasets | None:
    """Load the datasets that a worker needs. The trainer loads only SFT or DPO data, including `trainer.expert`."""
    if role == "explorer" and config.serve.enabled:  # Its episodes come from agents.
        return RunDatasets(TaskSampler([]), read_eval_datasets(config, loader))
    if role == "explorer":
        return RunDatasets.read(config, loader)
    if config.purpose == "rollouts":
        if not config.trainer.expert:
            return None
        examples = loader.load(config.trainer.expert.as_set(), "sft")
        return RunDatasets(TaskSampler([examples], config.tasks.shuffle, config.seed), [])
    if config.train_sets():
        return RunDatasets.read(config, loader)
    return RunDatasets(TaskSampler([]), read_eval_datasets(config, loader))


def read_eval_datasets(config: Config, loader: DatasetLoader | None = None) -> list[TaskDataset]:
    return [_read_dataset(task_set, config, config.evaluator(), loader) for task_set in config.eval_sets()]


def _check_workflow_columns(datasets: Sequence[TaskDataset]) -> None:
    """Reject a `workflow_key` that names no column. Every row would otherwise run the default workflow."""
    for key in dict.fromkeys(dataset.settings.workflow_key for dataset in datasets):
        with_key = [dataset for dataset in datasets if dataset.settings.workflow_key == key]
        if key and not any(dataset.has_column(key) for dataset in with_key):
            hint = suggest(key, [name for dataset in with_key for name in dataset[0].row])
            raise ConfigError(f"No task has the column '{key}' (workflow_key). {hint}")


def _check_cohort_column(config: Config, datasets: Sequence[TaskDataset]) -> None:
    """Reject a `by` that names no column. The curriculum would otherwise run without its shared priors."""
    if config.tasks.sampler is None:
        return
    name, options = plugins.split("sampler", config.tasks.sampler)
    if name != "curriculum" or not (column := options.get("by")):
        return
    if all(column_value(task.row, column) is None for dataset in datasets for task in dataset):
        hint = suggest(column, [name for dataset in datasets for name in dataset[0].row])
        raise ConfigError(f"No task has a value in the column '{column}' (tasks.sampler.by). {hint}")


def _read_dataset(
    task_set: TaskSet, config: Config, explorer: ExplorerConfig, loader: DatasetLoader | None
) -> TaskDataset:
    explorer = explorer.for_set(task_set)
    uses_math_reward = config.purpose == "rollouts" and any(spec["name"] == "math" for spec, _ in explorer.rewards())
    return (loader or DatasetLoader()).load(task_set, config.purpose, explorer.workflow, uses_math_reward)
