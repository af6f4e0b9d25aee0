"""Which workflow plays a task: the one that its row names, that of its set, or the explorer's."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rollbook import calling, plugins
from rollbook.config import Config
from rollbook.explorer.session import Session
from rollbook.task import Task

Workflow = Callable[[Task, Session], Awaitable[Any]]


class Playbook:
    def __init__(self, config: Config) -> None:
        sets = (each for each in (*config.tasks.sources, *config.evaluation.sets) if each.workflow is not None)
        self._specs = {"": config.explorer.workflow} | {each.name: each.workflow for each in sets}
        self._place = calling.on_shared_loop if config.explorer.shared_loop else calling.on_own_loop
        self._built = functools.cache(self._build)
        for name in self._specs:  # so that one which cannot start fails before any task
            self._built(name, None)

    def workflow(self, task: Task) -> Workflow:
        name = task.id.partition(":")[0]
        name = name if name in self._specs else ""
        is_configured = task.workflow == plugins.split("workflow", self._specs[name])[0]
        return self._built(name, None if is_configured else task.workflow)

    def _build(self, set_name: str, named: str | None) -> Workflow:
        """A user's own is kept off the explorer's loop."""
        spec = self._specs[set_name] if named is None else named
        workflow: Workflow = plugins.build("workflow", spec)
        if ":" not in plugins.split("workflow", spec)[0]:
            return workflow

        async def run(task: Task, chat: Session) -> Any:
            if not inspect.isawaitable(playing := workflow(task, chat)):
                raise TypeError("a workflow must be an `async def` function")
            return await playing

        return lambda task, chat: self._place(run(task, chat))
