"""Reward functions that were written for TRL's `GRPOTrainer`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import PrivateAttr

from rollbook import plugins
from rollbook.experience import Experience
from rollbook.plugins import Options
from rollbook.policy.vocabulary import Message
from rollbook.task import Task


class Trl(Options):
    """Calls `function(prompts, completions, completion_ids, **columns)` once for a group's finished episodes."""

    batch: ClassVar[bool] = True

    function: Any
    conversational: bool | None = None  # messages rather than text; by default, as the task's prompt is
    _function: Any = PrivateAttr(None)

    def model_post_init(self, _: Any) -> None:
        plugins.check("function", self.function)

    def __call__(
        self,
        responses: list[str],
        task: Task,
        messages: Sequence[Sequence[Message]],
        records: Sequence[Sequence[Experience]],
    ) -> Any:
        if self._function is None:  # late, since a class may load a model
            self._function = plugins.build("function", self.function)
        prompt, count = task.prompt, len(responses)
        completions: list[Any] = responses
        conversational = isinstance(prompt, list) if self.conversational is None else self.conversational
        if conversational:
            prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            shown = sum(message["role"] == "assistant" for message in prompt)
            completions = [list(own[_replies(own)[shown:][0] :]) for own in messages]
        columns = {"solution": task.answer, **task.row}  # TRL's own rewards read the answer under that name, as text
        if isinstance(columns["solution"], int | float):
            columns["solution"] = str(columns["solution"])
        given = {name: [value] * count for name, value in columns.items() if name not in ("prompt", "completion")}
        given |= {"prompts": [prompt] * count, "completions": completions}
        given["completion_ids"] = [[t for r in own for t in r.tokens[r.action_mask].tolist()] for own in records]
        return self._function(**given | {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore})


def _replies(messages: Sequence[Message]) -> list[int]:
    return [position for position, message in enumerate(messages) if message["role"] == "assistant"]


def _ignore(*_: Any, **__: Any) -> None:
    """TRL's logging hooks. Rollbook logs the score itself."""
