"""How long a run is when `tasks.epochs` has a say in it."""

import logging

from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.coordinator import batches, run_state
from rollbook.coordinator.flow_control import NO_LIMIT, RunLimits
from rollbook.data.task_sampler import RunDatasets

log = logging.getLogger("rollbook")


def run_limits(config: Config, capacity: int | None = None, tasks: RunDatasets | None = None) -> RunLimits:
    steps, generates = config.step_limit or NO_LIMIT, config.purpose == "rollouts"
    return RunLimits(
        steps=steps,
        groups_per_step=config.trainer.groups_per_step,
        max_staleness=config.sync.max_staleness,
        max_uses=config.buffer.max_uses,
        capacity=capacity,
        where=config.buffer.where,
        epochs=config.tasks.epochs if config.train_sets() and generates else 0,
        examples=(config.tasks.epochs or 0) * len(tasks.train) if tasks and not generates else 0,
        first_version=min(config.trainer.expert.warmup_steps, steps) if config.trainer.expert else 0,
        lockstep=config.sync.lockstep,
    )


def with_schedule_end(config: Config) -> Config:
    """Set `decay_steps` for a learning rate that decays over `tasks.epochs`. That takes the number of tasks."""
    if config.trainer.schedule == "constant" or config.trainer.decay_steps is not None:
        return config
    tasks = RunDatasets.read(config)
    steps = run_limits(config, tasks=tasks).steps_for_epochs(len(tasks.train))
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"decay_steps": steps})})


def warn_if_steps_end_first(plan: RunLimits, task_count: int) -> None:
    needed = plan.steps_for_epochs(task_count)
    if needed and plan.steps < needed - (plan.max_uses - 1):
        log.warning(
            "trainer.steps is %d, but tasks.epochs needs about %d steps, so the steps will end the run first. "
            "Set trainer.steps=null to train on every task.",
            *(plan.steps, needed),
        )


def warn_if_steps_ended_first(config: Config, plan: RunLimits, storage: Storage) -> None:
    """For a trainer that has finished."""
    has_other_end = config.tasks.epochs or not config.train_sets()
    if (
        has_other_end
        and storage.read(run_state.last_step) >= plan.steps
        and (left := storage.read(batches.groups_left, plan))
    ):
        log.warning(
            "The run stopped at its limit of %d step(s), with %s of %s not trained on. "
            "Raise trainer.steps to continue it.",
            *(plan.steps, f"{left:,} group(s)", "tasks.epochs" if config.train_sets() else "the buffer"),
        )
