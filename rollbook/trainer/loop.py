"""The trainer's loop: take a batch from the buffer, train on it, commit the step, then publish and save the weights."""

import logging
import time
from collections.abc import Sequence

from rollbook.config import Config
from rollbook.coordinator import run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.task_sampler import TaskSampler
from rollbook.sync import evaluation_weights
from rollbook.sync.publisher import Publisher
from rollbook.trainer.batch_loader import BatchLoader
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.early_stopping import EarlyStopping
from rollbook.trainer.evaluation import evaluate_if_due
from rollbook.trainer.guards import Guards, check_group_size
from rollbook.trainer.learner import NonFiniteError
from rollbook.trainer.model_card import write_model_card
from rollbook.trainer.redo import LoggedSteps
from rollbook.trainer.resume import is_checkpoint_due, resume
from rollbook.utils import atomic_io

log = logging.getLogger(__name__)


def train(config: Config, worker: Worker, examples: TaskSampler | None, eval_sets: Sequence[TaskDataset]) -> None:
    """Train until the last step, or until `worker.stopping` is set. Either way, the last step is checkpointed.

    `examples` is the SFT, DPO or expert data, if any. `eval_sets` are for SFT and DPO, which run without an explorer.
    """
    check_group_size(config)
    loader = BatchLoader(config, worker, examples)
    guards, early_stopping = Guards(config, worker, loader), EarlyStopping(config, worker.storage)
    logged_steps = LoggedSteps(config, worker.storage)
    worker.status = "loading the model"
    with (
        DistributedLearner(logged_steps.learner_config()) as learner,
        Publisher(config, worker, learner) as publisher,
        Checkpoints(config, worker, learner) as checkpoints,
    ):
        if not resume(config, worker, logged_steps, learner, checkpoints, publisher):
            return  # A stop was requested while the logged steps were being redone.
        evaluate_if_due(config, worker, learner, eval_sets, loader.last_step)

        # Training has stalled when every advantage was 0 for `trainer.max_zero_advantage_steps` steps in a row.
        step_start = time.monotonic()
        while not guards.is_stalled and not early_stopping.should_stop():
            batch = loader.next_batch(learner.policy)
            if not batch or early_stopping.should_stop():  # In lockstep, an evaluation ends during that wait.
                break
            step = loader.last_step + 1
            try:
                result = learner.step(batch.groups, step)
            except NonFiniteError as error:
                loader.reject(batch.group_pks, "non_finite", str(error))
                continue
            guards.check_step(batch, result)
            step_end = time.monotonic()
            metrics = loader.commit(batch, result, publisher.timings() | {"time/step": step_end - step_start})
            step_start = step_end
            _log_step(config, worker.progress(step), metrics)
            will_be_evaluated = evaluation_weights.schedule_if_due(config, worker, step, learner.weights)
            if step % config.sync.interval == 0:
                publisher.publish(step)
            checkpoints.raise_if_failed()
            if is_checkpoint_due(config, step, will_be_evaluated):
                checkpoints.start_saving(step, then=loader.prune)
            evaluate_if_due(config, worker, learner, eval_sets, step)

        checkpoints.save(loader.last_step)
        if worker.stopping.is_set():
            log.info("The trainer has stopped and saved after step %d.", loader.last_step)
            return
        guards.report_stall()
        evaluate_if_due(config, worker, learner, eval_sets, loader.last_step, final=True)
        guards.check_trained()  # A run that learned from no batch must not save a model.
        publisher.publish(loader.last_step, last=True)
        with atomic_io.atomic_path(config.run_dir / "model") as folder:
            learner.save(folder)
            write_model_card(folder, config.model_dump(mode="json"), worker.storage, loader.last_step)
        worker.storage.write(run_state.put, run_state.FINISHED, {"step": loader.last_step, "trainer": worker.id})


def _log_step(config: Config, progress: str, metrics: dict[str, float]) -> None:
    formats = {
        "rollout/reward": "reward {:.3f}",
        "rollout/response_tokens": "length {:.0f}",
        "rollout/truncated": "truncated {:4.0%}",
        "train/loss": "loss {:+.3f}",
        "train/grad_norm": "grad norm {:.2f}",
    }
    if config.purpose == "rollouts":
        formats["train/logprob_gap"] = "logprob gap {:.1e}"
    columns = [template.format(metrics[name]) for name, template in formats.items() if name in metrics]
    log.info("step %s  %s  %.1f s", progress, "  ".join(columns), metrics["time/step"])
