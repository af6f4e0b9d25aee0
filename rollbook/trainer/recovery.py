"""From a checkpoint and the log to the weights of the last committed step.

`rollbook replay` writes a changed log and resumes from it, so it needs no loop of its own.
"""

import logging

from rollbook.buffer import history
from rollbook.buffer.control.worker import Worker
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config
from rollbook.errors import RollbookError
from rollbook.sync.publishing import Publisher
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.feed import Feed
from rollbook.trainer.learner import NonFinite
from rollbook.trainer.team import Team

log = logging.getLogger(__name__)


def recover(
    config: Config, worker: Worker, feed: Feed, team: Team, checkpoints: Checkpoints, publisher: Publisher
) -> bool:
    """Also publishes what an unbroken run would have by now. False means that it was asked to stop."""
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
            _redo(worker.storage, feed, team, step)
        if step >= due and (publisher.version is None or publisher.version < due):
            publisher.publish(step)
        if step % config.trainer.save_every == 0:  # so that repeated crashes still make headway
            checkpoints.save(step)
    return True


def _redo(storage: Storage, feed: Feed, team: Team, step: int) -> None:
    """A step that a replay has changed gets its advantages and metrics the first time that it is trained."""
    if storage.read(history.is_skipped, step):
        return
    groups, changed = feed.logged(step), storage.read(history.is_pending, step)
    for group in groups if changed else ():  # the model may be another
        if reason := next(filter(None, map(team.policy.refusal, group.experiences)), None):
            raise RollbookError(f"Step {step} cannot be replayed: the model cannot score {group.id} ({reason}).")
    try:
        update = team.step(groups, step)
    except NonFinite as error:
        raise RollbookError(f"Step {step} cannot be redone: {error}.") from error
    if changed:
        storage.write(history.complete, step, update.advantages, update.metrics)
