"""`eval/loss` for SFT and DPO, which have no explorer to evaluate them."""

import logging
from collections.abc import Sequence
from typing import Any

from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import rollout_scheduler, run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.sft import group_of
from rollbook.errors import RollbookError
from rollbook.trainer.distributed import DistributedLearner

log = logging.getLogger(__name__)


def evaluate(
    config: Config, worker: Worker, team: DistributedLearner, sets: Sequence[TaskDataset], step: int, final: bool
) -> None:
    """If one is due. The examples are stored with the first evaluation, and those that are too long are left out."""
    if not sets or not config.evaluation.is_due(step, worker.storage.read(run_state.get, run_state.EVALUATED), final):
        return
    worker.doing = f"evaluating step {step}"
    policy: Any = team.policy
    groups = {
        tasks.settings.name: [group_of(task, f"{task.id}@0", policy.vocabulary, policy.max_model_len) for task in tasks]
        for tasks in sets
    }
    metrics: dict[str, float] = {}
    for name, own in groups.items():
        fitting = [g for g in own if all(r.finish_reason == "stop" and r.action_mask.any() for r in g.experiences)]
        if not fitting:
            raise RollbookError(f"No held-out example of '{name}' has a reply and fits in model.max_model_len.")
        figures = team.measure(fitting) | {"truncated": 1 - len(fitting) / len(own)}
        prefix = "eval" if name == "eval" else f"eval/{name}"
        metrics |= {f"{prefix}/{key}": value for key, value in figures.items()}
        log.info("step %d: held-out loss %.4f on %d examples of %s", step, figures["loss"], len(fitting), name)
    losses = [value for key, value in metrics.items() if key.endswith("/loss")]
    entries = [GroupInsert(group, evaluation=True) for own in groups.values() for group in own]
    worker.storage.write(
        rollout_scheduler.store_evaluation, step, entries, [], metrics | {"eval/loss": sum(losses) / len(losses)}
    )
