"""The trainer's loop: take a batch, step, commit, publish, save. A resume first redoes what the log holds."""

import logging
import time
from collections.abc import Sequence

from rollbook.config import Config
from rollbook.coordinator import batches, run_state
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.task_sampler import TaskSampler
from rollbook.sync.publisher import Publisher
from rollbook.trainer.baselines import check_group_size
from rollbook.trainer.batch_loader import BatchLoader
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.distributed import DistributedLearner
from rollbook.trainer.evaluation import evaluate
from rollbook.trainer.guards import Guards
from rollbook.trainer.learner import NonFiniteError
from rollbook.trainer.resume import recover
from rollbook.utils import atomic_io

log = logging.getLogger(__name__)


def train(config: Config, worker: Worker, examples: TaskSampler | None, held_out: Sequence[TaskDataset]) -> None:
    """Run until the last step, or until `worker.stopping` is set. Either way the state is saved."""
    check_group_size(config)
    feed = BatchLoader(config, worker, examples)
    guards = Guards(config, worker, feed)
    worker.doing = "loading the model"
    with DistributedLearner(config) as team, Publisher(config, worker, team) as publisher:
        checkpoints = Checkpoints(config, worker, team)
        if not recover(config, worker, feed, team, checkpoints, publisher):
            return
        evaluate(config, worker, team, held_out, feed.last_step, final=False)
        clock = time.monotonic()
        while not guards.is_stalled and (batch := feed.next_batch(team.policy)):
            step = feed.last_step + 1
            try:
                update = team.step(batch.groups, step)
            except NonFiniteError as error:
                feed.reject(batch.seqs, "non_finite", str(error))
                continue
            guards.before_commit(batch, update)
            update.metrics.update(publisher.timings())
            began, clock = clock, time.monotonic()
            _report(config, worker, step, feed.commit(batch, update, clock - began))
            if step % config.sync.interval == 0:
                publisher.publish(step)
            if step % config.trainer.save_every == 0:
                checkpoints.save(step)
                feed.prune()
            evaluate(config, worker, team, held_out, step, final=False)
        checkpoints.save(feed.last_step)
        if worker.stopping.is_set():
            log.info("stopped and saved after step %d", feed.last_step)
            return
        if guards.is_stalled and feed.last_step < worker.plan.steps:
            guards.explain_stall()
        evaluate(config, worker, team, held_out, feed.last_step, final=True)
        _finish(config, worker, team, publisher, feed.last_step)


def _finish(config: Config, worker: Worker, team: DistributedLearner, publisher: Publisher, step: int) -> None:
    if not step:
        reasons = ", ".join(f"{n} by {why}" for why, n in worker.storage.read(batches.drop_counts).items())
        raise worker.abort_run(
            f"There was nothing to train on. Groups kept from training: {reasons or 'none were stored'}."
        )
    publisher.publish(step, last=True)
    with atomic_io.atomic_path(config.run_dir / "model") as partial:
        team.save(partial)
    worker.storage.write(run_state.put, run_state.FINISHED, {"step": step, "trainer": worker.id})


def _report(config: Config, worker: Worker, step: int, metrics: dict[str, float]) -> None:
    shown = {
        "rollout/reward": "reward {:.3f}",
        "rollout/truncated": "truncated {:4.0%}",
        "train/loss": "loss {:+.3f}",
    }
    shown |= {"train/logprob_gap": "logprob gap {:.1e}"} if config.purpose == "rollouts" else {}
    parts = [text.format(metrics[name]) for name, text in shown.items() if name in metrics]
    log.info("step %s  %s  %.1f s", worker.progress(step), "  ".join(parts), metrics["time/step"])
