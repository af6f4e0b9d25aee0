"""The held-out loss of SFT and DPO runs, which have no explorer to evaluate them."""

import logging
from collections.abc import Sequence

from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import rollout_scheduler, run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.sft import tokenize_example
from rollbook.errors import RollbookError
from rollbook.experience import Group
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.offline_data import require_language_model

log = logging.getLogger(__name__)


def evaluate_if_due(
    config: Config,
    worker: Worker,
    learner: DistributedLearner,
    datasets: Sequence[TaskDataset],
    step: int,
    final: bool = False,
) -> None:
    """Store `eval/loss` if an evaluation is due. The first evaluation also stores the examples themselves."""
    if not datasets:
        return
    if not config.evaluation.is_due(step, worker.storage.read(run_state.get, run_state.EVALUATED), final):
        return
    worker.status = f"evaluating step {step}"
    policy = require_language_model(learner.policy)
    metrics: dict[str, float] = {}
    inserts: list[GroupInsert] = []
    for dataset in datasets:
        name = dataset.settings.name
        groups = [tokenize_example(task, f"{task.id}@0", policy.tokenizer, policy.max_model_len) for task in dataset]
        inserts += [GroupInsert(group, evaluation=True) for group in groups]
        complete = [group for group in groups if _is_complete(group)]
        if not complete:
            raise RollbookError(f"No held-out example of '{name}' has a response and fits in model.max_model_len.")
        set_metrics = learner.evaluate(complete) | {"truncated": 1 - len(complete) / len(groups)}
        prefix = "eval" if name == "eval" else f"eval/{name}"
        metrics |= {f"{prefix}/{key}": value for key, value in set_metrics.items()}
        log.info("step %d: held-out loss %.4f on %d examples of %s", step, set_metrics["loss"], len(complete), name)
    losses = [value for key, value in metrics.items() if key.endswith("/loss")]
    metrics["eval/loss"] = sum(losses) / len(losses)
    worker.storage.write(rollout_scheduler.store_evaluation, step, inserts, [], metrics)


def _is_complete(group: Group) -> bool:
    return all(record.finish_reason == "stop" and record.action_mask.any() for record in group.experiences)
