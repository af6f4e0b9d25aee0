"""The `trl` reward, which adapts a reward function that was written for TRL's `GRPOTrainer`."""

import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar

from pydantic import PrivateAttr

from rollbook import plugins
from rollbook.experience import Experience, Task
from rollbook.plugins import Options
from rollbook.policy.chat_template import is_prefill
from rollbook.policy.messages import Message
from rollbook.utils.concurrency import PermanentFailure

# Python raises these when a function reads text as messages: `completion[0]["content"]` or `completion[0].get(...)`.
_EXPECTED_MESSAGES = re.compile("string indices must be integers|'str' object has no attribute 'get'")
_LIST_OF_STR = re.compile(r"(?i)(\w+\.)*(list|sequence)\[str\]")
_build_lock = threading.Lock()


class Trl(Options):
    """Calls `function(prompts, completions, completion_ids, **columns)` once for a group's finished episodes."""

    batch: ClassVar[bool] = True  # It receives all the responses of a group in one call.

    function: Any  # The TRL reward function, such as "mine.py:reward".
    conversational: bool | None = None  # If true, the function gets messages, not text. By default this is detected.
    _function: Callable[..., object] | None = PrivateAttr(None)

    def model_post_init(self, _: object) -> None:
        plugins.check("function", self.function)

    def __call__(
        self,
        responses: list[str],
        task: Task,
        messages: Sequence[Sequence[Message]],
        records: Sequence[Sequence[Experience]],
    ) -> object:
        with _build_lock:
            if self._function is None:  # It is built on first use, because a class may load a model.
                self._function = plugins.build("function", self.function)
        function = self._function
        signature = inspect.signature(function)

        def score(conversational: bool) -> object:
            prompt = task.prompt
            completions: Sequence[object] = responses
            if conversational:
                prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
                completions = [_completion(conversation, prompt) for conversation in messages]
            arguments: dict[str, object] = {name: [value] * len(responses) for name, value in _columns(task).items()}
            arguments |= {"prompts": [prompt] * len(responses), "completions": completions}
            arguments["completion_ids"] = [_sampled_ids(episode) for episode in records]
            return function(**_accepted_arguments(signature, arguments))

        if self.conversational is not None:
            return score(self.conversational)
        if _declares_text(signature):
            return score(False)
        if isinstance(task.prompt, list):
            return score(True)
        return _try_text_then_messages(score)


def _try_text_then_messages(score: Callable[[bool], Any]) -> object:
    """Score the completions as text, and again as messages if the function turns out to expect those.

    The task's prompt is text, but it was sampled as a chat, so a function may be written for either form.
    """

    def retry_with_messages(error: Exception) -> Any:
        if not _EXPECTED_MESSAGES.search(str(error)):
            raise error
        return score(True)

    async def await_scores(scores: Awaitable[object]) -> object:
        try:
            return await scores
        except (TypeError, AttributeError) as error:
            return await retry_with_messages(error)

    try:
        scores = score(False)
    except (TypeError, AttributeError) as error:
        return retry_with_messages(error)
    return await_scores(scores) if inspect.isawaitable(scores) else scores


def _declares_text(signature: inspect.Signature) -> bool:
    completions = signature.parameters.get("completions")
    return completions is not None and bool(_LIST_OF_STR.fullmatch(str(completions.annotation)))


def _completion(conversation: Sequence[Message], prompt: Sequence[Message]) -> list[Message]:
    """Return the conversation from the policy's first response on. The prompt may hold assistant messages too."""
    response_indices = [index for index, message in enumerate(conversation) if message["role"] == "assistant"]
    responses_in_prompt = sum(message["role"] == "assistant" for message in prompt) - is_prefill(prompt)
    return list(conversation[response_indices[responses_in_prompt] :])


def _sampled_ids(episode: Sequence[Experience]) -> list[int]:
    return [token for record in episode for token in record.tokens[record.action_mask].tolist()]


def _columns(task: Task) -> dict[str, object]:
    """Return the task's columns. The answer is added as `solution`, in text, which is how TRL's own rewards read it."""
    columns = {"solution": task.answer, **task.row, **task.with_nulls}
    if isinstance(columns["solution"], int | float):
        columns["solution"] = str(columns["solution"])
    return {name: value for name, value in columns.items() if name not in ("prompt", "completion")}


def _accepted_arguments(signature: inspect.Signature, arguments: dict[str, object]) -> dict[str, object]:
    """Add TRL's hooks to the arguments, and return those that the function takes."""
    available = arguments | {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and parameter.default is parameter.empty and name not in available:
            names = ", ".join(arguments)
            raise PermanentFailure(f"the reward takes '{name}', but no task has that column. It can take {names}")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return available
    return {name: value for name, value in available.items() if name in signature.parameters}


def _ignore(*_: object, **__: object) -> None:
    """Stand in for TRL's logging hooks. Rollbook logs the score itself."""
