"""A dataset's rows as groups to learn from: an SFT conversation is one record, and a preference pair is two."""

from typing import Any

from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.policy.conversations import record_of
from rollbook.policy.vocabulary import Vocabulary
from rollbook.task import Task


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
        raise ConfigError(f"The example {task.id} (rows count from 0) cannot be used: {error}") from error
    return Group(id=group_id, experiences=records)
