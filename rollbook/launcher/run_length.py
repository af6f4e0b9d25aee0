"""Work out a run's length from `trainer.steps` and `tasks.epochs`, and warn when the steps cut the epochs short."""

import logging

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import batches, run_state
from rollbook.coordinator.flow_control import NO_LIMIT, RunLimits
from rollbook.data.task_sampler import DatasetLoader, RunDatasets

log = logging.getLogger("rollbook")


def run_limits(config: Config, capacity: int | None = None, datasets: RunDatasets | None = None) -> RunLimits:
    steps = config.step_limit or NO_LIMIT
    generates = config.purpose == "rollouts"
    epochs = config.tasks.epochs if config.train_sets() and generates else 0
    return RunLimits(
        steps=steps,
        groups_per_step=config.trainer.groups_per_step,
        max_staleness=config.sync.max_staleness,
        max_uses=config.buffer.max_uses,
        capacity=capacity,
        where=config.buffer.where,
        epochs=None if config.serve.enabled else epochs,
        examples=(config.tasks.epochs or 0) * len(datasets.train) if datasets and not generates else 0,
        first_version=min(config.trainer.expert.warmup_steps, steps) if config.trainer.expert else 0,
        lockstep=config.sync.lockstep and not config.serve.enabled,
    )


def with_schedule_end(config: Config, loader: DatasetLoader | None = None) -> Config:
    """Fill in `decay_steps` for a learning rate that decays over `tasks.epochs`. This reads and counts the tasks."""
    if config.trainer.schedule == "constant" or config.trainer.decay_steps is not None:
        return config
    datasets = RunDatasets.read(config, loader)
    steps = run_limits(config, datasets=datasets).steps_for_epochs(len(datasets.train))
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"decay_steps": steps})})


def warn_if_steps_end_first(limits: RunLimits, task_count: int) -> None:
    """Warn, when a run starts, if `trainer.steps` will end it before `tasks.epochs` does."""
    needed = limits.steps_for_epochs(task_count)
    if needed and limits.steps < needed - (limits.max_uses - 1):
        log.warning(
            f"trainer.steps is {limits.steps}, but tasks.epochs needs about {needed} steps, so the step limit will end "
            "the run first. Set trainer.steps=null to train on every task."
        )


def warn_if_steps_ended_first(config: Config, limits: RunLimits, storage: Storage) -> None:
    """Warn, when the trainer has finished, if `trainer.steps` left part of the epochs or of the buffer untrained."""
    tasks_are_endless = config.serve.enabled or (config.train_sets() and not config.tasks.epochs)
    if tasks_are_endless or storage.read(run_state.last_step) < limits.steps:
        return
    if groups_left := storage.read(batches.groups_left, limits):
        source = "tasks.epochs" if config.train_sets() else "the buffer"
        log.warning(
            f"The run stopped at its limit of {limits.steps} step(s), with {groups_left:,} group(s) of {source} not "
            "trained on. Raise trainer.steps to continue it."
        )
