"""Reward functions that were written for TRL's `GRPOTrainer`."""

import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar

from pydantic import PrivateAttr

from rollbook import plugins
from rollbook.experience import Experience, Task
from rollbook.plugins import Options
from rollbook.policy.tokenizer import Message
from rollbook.utils.concurrency import PermanentFailure

# What Python says when a function reads text as messages: `completion[0]["content"]` or `completion[0].get(...)`.
_WANTED_MESSAGES = re.compile("string indices must be integers|'str' object has no attribute 'get'")
_TEXTS = re.compile(r"(?i)(\w+\.)*(list|sequence)\[str\]")
_building = threading.Lock()


class Trl(Options):
    """Calls `function(prompts, completions, completion_ids, **columns)` once for a group's finished episodes."""

    batch: ClassVar[bool] = True

    function: Any
    conversational: bool | None = None  # messages rather than text; by default, whichever the function reads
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
        with _building:
            if self._function is None:  # late, since a class may load a model
                self._function = plugins.build("function", self.function)
        signature = inspect.signature(self._function)

        def score(conversational: bool) -> Any:
            prompt = task.prompt
            completions: list[Any] = responses
            if conversational:
                prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
                shown = sum(message["role"] == "assistant" for message in prompt)
                completions = [list(own[_replies(own)[shown:][0] :]) for own in messages]
            arguments = {name: [value] * len(responses) for name, value in _columns(task).items()}
            arguments |= {"prompts": [prompt] * len(responses), "completions": completions}
            arguments["completion_ids"] = [
                [t for r in own for t in r.tokens[r.action_mask].tolist()] for own in records
            ]
            return self._function(**_accepted(signature, arguments))

        if self.conversational is not None:
            return score(self.conversational)
        if _declares_text(signature):
            return score(False)
        if isinstance(task.prompt, list):
            return score(True)
        return _as_text_or_else_messages(score)


def _as_text_or_else_messages(score: Callable[[bool], Any]) -> Any:
    """A task's prompt is text, but it was sampled as a chat, so a function may read either form of the completions."""

    def as_messages(error: Exception) -> Any:
        if not _WANTED_MESSAGES.search(str(error)):
            raise error
        return score(True)

    async def awaited(scores: Awaitable[Any]) -> Any:
        try:
            return await scores
        except (TypeError, AttributeError) as error:
            return await as_messages(error)

    try:
        scores = score(False)
    except (TypeError, AttributeError) as error:
        return as_messages(error)
    return awaited(scores) if inspect.isawaitable(scores) else scores


def _declares_text(signature: inspect.Signature) -> bool:
    completions = signature.parameters.get("completions")
    return completions is not None and bool(_TEXTS.fullmatch(str(completions.annotation)))


def _columns(task: Task) -> dict[str, Any]:
    """TRL's own rewards read the answer as `solution`, and as text."""
    columns = {"solution": task.answer, **task.row, **task.with_nulls}
    if isinstance(columns["solution"], int | float):
        columns["solution"] = str(columns["solution"])
    return {name: value for name, value in columns.items() if name not in ("prompt", "completion")}


def _accepted(signature: inspect.Signature, arguments: dict[str, Any]) -> dict[str, Any]:
    """Add TRL's hooks to the arguments, and keep those that the function takes."""
    offered = arguments | {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and parameter.default is parameter.empty and name not in offered:
            raise PermanentFailure(
                f"it takes '{name}', but no task has that column. It can take {', '.join(arguments)}"
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in signature.parameters}


def _replies(messages: Sequence[Message]) -> list[int]:
    return [position for position, message in enumerate(messages) if message["role"] == "assistant"]


def _ignore(*_: Any, **__: Any) -> None:
    """TRL's logging hooks. Rollbook logs the score itself."""
