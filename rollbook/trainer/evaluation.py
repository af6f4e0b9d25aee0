"""The held-out loss of SFT and DPO runs, which have no explorer to evaluate them."""

import logging
from collections.abc import Sequence

from rollbook.buffer.write import GroupInsert
from rollbook.config import Config
from rollbook.coordinator import rollout_scheduler, run_state, task_history
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.sft import is_trainable, tokenize_example
from rollbook.errors import RollbookError
from rollbook.operators.tracking import failure_reason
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
        inserts += [GroupInsert(group, evaluation=True, source=name) for group in groups]
        worker.storage.write(task_history.put_tasks, [task_history.TaskRow.of(task, "eval") for task in dataset])
        complete = [group for group in groups if is_trainable(group)]
        if not complete:
            raise RollbookError(f"No held-out example of '{name}' has a response and fits in model.max_model_len.")
        unfinished = sum(failure_reason(group.experiences) is not None for group in groups)
        set_metrics = learner.evaluate(complete) | {"truncated": unfinished / len(groups)}
        prefix = "eval" if name == "eval" else f"eval/{name}"
        metrics |= {f"{prefix}/{key}": value for key, value in set_metrics.items()}
        log.info("step %d: held-out loss %.4f on %d examples of %s", step, set_metrics["loss"], len(complete), name)
    losses = [value for key, value in metrics.items() if key.endswith("/loss")]
    metrics["eval/loss"] = sum(losses) / len(losses)
    worker.storage.write(rollout_scheduler.store_evaluation, step, inserts, [], metrics)
