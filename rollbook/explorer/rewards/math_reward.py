"""The `math` reward. The work is done in `rollbook.answers`."""

import logging
from collections.abc import Mapping

from rollbook.answers.comparison import Comparison, repeats_question
from rollbook.answers.extraction import final_answer
from rollbook.answers.reference import is_too_nested, read_reference
from rollbook.answers.statements import Question
from rollbook.experience import Task

log = logging.getLogger(__name__)


def math(response: str, task: Task, timeout: float = 5.0, tolerance: float | None = None) -> float:
    """Return 1 if the response's final answer equals the task's, and 0 otherwise.

    An answer that stalls the parser scores 0 after `timeout` seconds. `tolerance` is the relative error to accept. By
    default, exact forms must be equal, and a rounded decimal must have about six correct digits. If the task has no
    usable answer, ValueError is raised.
    """
    if timeout <= 0 or (tolerance is not None and not 0 <= tolerance < 1):
        raise ValueError("the math reward needs a timeout above 0, and a tolerance of at least 0 and below 1")
    question = Question(_prompt_text(task.prompt), *read_reference(task.answer))
    answer = final_answer(response, question)
    if not answer or is_too_nested(answer):
        return 0.0
    try:
        is_right = Comparison(timeout, tolerance).same(question.reference, answer)
    except TimeoutError:
        log.warning("%s: comparing the answer %.80r took over %g s, so it scores 0", task.id or "math", answer, timeout)
        return 0.0
    return float(is_right and not repeats_question(answer, question))


def _prompt_text(prompt: object) -> str:
    """Return the prompt's text. For a conversation, that is the text of its last message."""
    if isinstance(prompt, Mapping):
        return _prompt_text(prompt.get("content") or prompt.get("text"))
    if isinstance(prompt, list | tuple) and prompt:
        is_conversation = isinstance(prompt[-1], Mapping) and "role" in prompt[-1]
        return _prompt_text(prompt[-1]) if is_conversation else "\n".join(map(_prompt_text, prompt))
    return prompt if isinstance(prompt, str) else ""
