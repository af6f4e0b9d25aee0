"""A dataset's rows as groups to learn from: an SFT conversation is one record, and a preference pair is two."""

import logging
from typing import Any

import numpy as np

from rollbook.data import origins
from rollbook.data.tasks import Tasks
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Group
from rollbook.policy.conversations import record_of
from rollbook.policy.vocabulary import Vocabulary
from rollbook.task import Task

log = logging.getLogger(__name__)


def group_of(task: Task, group_id: str, vocabulary: Vocabulary, limit: int) -> Group:
    """`task` was read for `sft`, and has no answer, or for `preference`."""
    sides: Any = [([], None)] if task.answer is None else zip(task.answer, (1.0, 0.0), strict=True)
    try:
        records = [
            record_of(vocabulary, [*task.prompt, *reply], task.tools, limit, reward=reward, task_id=task.id)
            for reply, reward in sides
        ]
    except ConfigError:
        raise
    except Exception as error:  # a template may raise anything, and so may a picture's file
        log.warning("the example %s (rows count from 0) cannot be used: %s", task.id, error)
        facts = {"stop_reason": type(error).__name__, "info": {"error": str(error)}, "task_id": task.id}
        records = [Experience(tokens=np.zeros(0), action_mask=np.zeros(0), finish_reason="error", **facts)]  # type: ignore[arg-type]
    return Group(id=group_id, experiences=records)


def check_template(tasks: Tasks, vocabulary: Vocabulary) -> None:
    """Find out before the first step, and not thousands of rows later, that the template cannot serve some rows."""
    for row in tasks.specimens.values():
        try:
            group_of(tasks[row], "specimen", vocabulary, 0)
        except ConfigError as error:
            raise ConfigError(f"{origins.name_of(tasks.settings.path)}, row {row + 1}: {error}") from error
