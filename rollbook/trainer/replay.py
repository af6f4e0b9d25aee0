"""Redo a logged step. `rollbook replay` writes a changed log and resumes from it, so it needs no loop of its own."""

from rollbook.buffer import history
from rollbook.buffer.storages.base import Storage
from rollbook.errors import RollbookError
from rollbook.trainer.feed import Feed
from rollbook.trainer.learner import Learner


def redo(storage: Storage, feed: Feed, learner: Learner, step: int) -> None:
    """A step that a replay has changed gets its advantages and metrics the first time that it is trained."""
    if storage.read(history.is_skipped, step):
        return
    groups, changed = feed.logged(step), storage.read(history.is_pending, step)
    for group in groups if changed else ():  # the model may be another
        if reason := next(filter(None, map(learner.policy.refusal, group.experiences)), None):
            raise RollbookError(f"Step {step} cannot be replayed: the model cannot score {group.id} ({reason}).")
    update = learner.step(groups, step)
    if changed:
        storage.write(history.complete, step, update.advantages, update.metrics)
