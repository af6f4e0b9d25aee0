"""The trainer's loop: take a batch, step, commit, publish, save. A resume first redoes what the log holds."""

import logging
import time
from collections.abc import Sequence

from rollbook import files, plugins
from rollbook.buffer.control import state, stepping
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.data.schedule import Schedule
from rollbook.data.tasks import Tasks
from rollbook.errors import RollbookError
from rollbook.policy.loading import load_policy, load_teacher
from rollbook.sync.checkpoint import Publisher
from rollbook.trainer import replay
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.feed import Feed
from rollbook.trainer.held_out import evaluate
from rollbook.trainer.learner import Learner, NonFinite

log = logging.getLogger(__name__)


def train(config: Config, worker: Worker, examples: Schedule | None, held_out: Sequence[Tasks]) -> None:
    """Run until the last step, or until `worker.stopping` is set. Either way the state is saved."""
    feed = Feed(config, worker, examples)
    worker.doing = "loading the model"
    policy = (learner := make_learner(config)).policy
    checkpoints, publisher = Checkpoints(config, worker, learner), Publisher(config, worker)
    if not _recover(config, worker, feed, learner, checkpoints, publisher):
        return

    evaluate(config, worker, learner, held_out, feed.last_step, final=False)
    clock = time.monotonic()
    while batch := feed.next_batch(policy):
        step = feed.last_step + 1
        try:
            update = learner.step(batch.groups, step)
        except NonFinite as error:
            feed.reject(batch.seqs, "non_finite", str(error))
            continue
        metrics = feed.commit(batch, update, -clock + (clock := time.monotonic()))
        log.info("step %d/%d  %s", step, config.trainer.steps, _progress(metrics))
        if step % config.sync.interval == 0:
            publisher.publish(policy.module, step)
        if step % config.trainer.save_every == 0:
            checkpoints.save(step)
            feed.prune()
        evaluate(config, worker, learner, held_out, step, final=False)

    checkpoints.save(feed.last_step)
    if worker.stopping.is_set():
        log.info("stopped and saved after step %d", feed.last_step)
        return
    if not feed.last_step:
        reasons = ", ".join(f"{n} by {why}" for why, n in worker.storage.read(stepping.untrained).items())
        raise worker.halt(f"There was nothing to train on. Groups kept from training: {reasons or 'none were stored'}.")
    evaluate(config, worker, learner, held_out, feed.last_step, final=True)
    publisher.publish(policy.module, feed.last_step, durable=True)
    with files.atomic(config.run_dir / "model") as partial:
        policy.save(partial)
    worker.storage.write(state.put, state.FINISHED, {"step": feed.last_step, "trainer": worker.id})


def make_learner(config: Config) -> Learner:
    policy, algorithm = load_policy(config, config.trainer.device), plugins.build("algorithm", config.trainer.algorithm)
    teacher = load_teacher(config, algorithm.teacher, policy) if hasattr(algorithm, "teacher") else None
    return Learner(policy, algorithm, config.trainer, config.seed, teacher)


def _recover(
    config: Config, worker: Worker, feed: Feed, learner: Learner, checkpoints: Checkpoints, publisher: Publisher
) -> bool:
    """Rebuild the weights of the last committed step, and publish what an unbroken run would have by now."""
    saved = checkpoints.restore()
    due = feed.last_step - feed.last_step % config.sync.interval
    if feed.last_step:
        log.info("resuming after step %d, from the checkpoint of step %d", feed.last_step, saved)
    for step in range(saved, feed.last_step + 1):
        if worker.stopping.is_set():
            return False
        if step > saved:
            worker.doing = f"redoing step {step}"
            log.info("%s from the log", worker.doing)
            try:
                replay.redo(worker.storage, feed, learner, step)
            except NonFinite as error:
                raise RollbookError(f"Step {step} cannot be redone: {error}.") from error
        if step >= due and (publisher.version is None or publisher.version < due):
            publisher.publish(learner.policy.module, step)
        if step % config.trainer.save_every == 0:  # so that repeated crashes still make headway
            checkpoints.save(step)
    return True


def _progress(metrics: dict[str, float]) -> str:
    shown = {"rollout/reward": "reward {:.3f}", "rollout/truncated": "cut off {:4.0%}", "train/loss": "loss {:+.3f}"}
    parts = [text.format(metrics[name]) for name, text in shown.items() if name in metrics]
    return "  ".join([*parts, f"{metrics['time/step']:.1f} s"])
