"""How a set's tasks are played and judged."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rollbook import calling, plugins
from rollbook.config.sections import Explorer
from rollbook.explorer.judging import Judge
from rollbook.explorer.session import Session
from rollbook.task import Task


class Recipe:
    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self.judges = [Judge(spec, options, explorer) for spec, options in explorer.judges()]
        self.workflow = functools.cache(self._build_workflow)
        self.workflow(None)

    def _build_workflow(self, name: str | None) -> Callable[[Task, Session], Awaitable[Any]]:
        """The config's workflow, or the one that a row names. A user's own is kept off the explorer's loop."""
        configured = self._explorer.workflow
        spec = configured if name in (None, plugins.split("workflow", configured)[0]) else name or ""
        workflow = plugins.build("workflow", spec)
        if ":" not in plugins.split("workflow", spec)[0]:
            return workflow

        async def run(task: Task, chat: Session) -> Any:
            if not inspect.isawaitable(playing := workflow(task, chat)):
                raise TypeError("a workflow must be an `async def` function")
            return await playing

        place = calling.on_shared_loop if self._explorer.shared_loop else calling.on_own_loop
        return lambda task, chat: place(run(task, chat))
