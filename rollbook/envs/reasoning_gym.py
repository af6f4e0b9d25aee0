"""Reasoning Gym's generated datasets as a source of tasks, and their scorers as a reward."""

import ast
import dataclasses
import functools
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from rollbook.data import Row
from rollbook.errors import ConfigError, import_extra, require_extra, suggest
from rollbook.experience import Task
from rollbook.plugins import Options
from rollbook.utils.subprocess_worker import SubprocessWorker

log = logging.getLogger(__name__)

INSTRUCTION = "Give your final answer between <answer> and </answer>."
COLUMN = "reasoning_gym"  # It holds what the scorer needs, as a Python literal: JSON would lose its tuples and sets.

# The scorers of these datasets run the model's answer as Python code, through `eval` or through SymPy's parser.
EVALUATED_AS_LITERALS = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
EVALUATED_AS_FORMULAS = {
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
}
_FUNCTION = r"(?:a|arc)?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[Aa]bs|pi"
_FORMULA_TOKEN = re.compile(rf"\d+\.?\d*|\.\d+|(?:{_FUNCTION}|[A-Za-z])\b|[-+*/^()\s]", re.ASCII)

_worker, _worker_lock = SubprocessWorker(), threading.Lock()


def tasks(
    dataset: str,
    count: int = 1000,
    first: int = 0,
    levels: int | list[int] | None = None,
    instruction: str | None = INSTRUCTION,
    **options: object,
) -> Iterator[Row]:
    """Yield the tasks numbered from `first`, which take the levels in turn. `options` configure the dataset."""
    if reserved := options.keys() & {"seed", "size"}:  # Seeds 0 and 1 would give the same tasks, shifted by one.
        raise ConfigError(f"Choose Reasoning Gym's tasks with count and first, not with {reserved.pop()}.")
    level_list = [None] if levels is None else [levels] if isinstance(levels, int) else levels
    if not level_list:
        raise ConfigError("Reasoning Gym's levels must not be an empty list.")
    settings = [_settings(dataset, level, options) | {"seed": 0, "size": first + count} for level in level_list]
    generators = [_create_dataset(dataset, repr(level_settings)) for level_settings in settings]
    for number in range(first, first + count):
        turn = number % len(level_list)
        entry = generators[turn][number]
        yield {
            "prompt": "\n\n".join(filter(None, [entry["question"].strip(), instruction])),
            "answer": None if entry["answer"] is None else str(entry["answer"]),
            "dataset": dataset,
            "level": level_list[turn],
            COLUMN: repr((dataset, settings[turn], _as_literal(entry))),
        }


class Scorer(Options):
    """Scores the last `<answer>` element, or else all the text after the thinking, with the dataset's own scorer."""

    concurrency: ClassVar[int] = 1
    own_timeout: ClassVar[bool] = True  # `explorer.reward_timeout` would also count the start of the process.

    timeout: float = Field(10.0, gt=0)  # An answer that stalls its scorer for this many seconds scores 0.

    def model_post_init(self, _: object) -> None:
        require_extra("reasoning_gym", "reasoning-gym")

    def __call__(self, response: str, task: Task, content: str | None = None) -> float:
        if COLUMN not in task.row:
            raise ConfigError(f"The reasoning_gym reward scores only tasks of the reasoning_gym source, not {task.id}.")
        dataset, settings, entry = ast.literal_eval(task.row[COLUMN])
        answer = _final_answer(response if content is None else content)
        if not answer or not (answer == entry["answer"] or _is_harmless(dataset, answer)):
            return 0.0
        with _worker_lock:  # A scorer runs in another process, since only a kill ends an answer such as 9**9**9**9.
            _worker.run(None, _prepare, dataset, repr(settings))
            try:
                return _worker.run(self.timeout, _score, dataset, repr(settings), answer, entry)
            except TimeoutError:
                log.warning(
                    "%s: scoring the answer %.80r took over %g s, so it scores 0", task.id, answer, self.timeout
                )
                return 0.0


def _final_answer(content: str) -> str:
    before_end, end_tag, _ = content.rpartition("</answer>")
    return (before_end.rpartition("<answer>")[2] if end_tag else content).strip()


def _is_harmless(dataset: str, answer: str) -> bool:
    """Return whether the dataset's scorer can evaluate the answer without running code of the model's choice."""
    if dataset in EVALUATED_AS_FORMULAS:
        return not _FORMULA_TOKEN.sub("", answer)
    if dataset in EVALUATED_AS_LITERALS:
        try:
            expression = ast.parse(answer, mode="eval")
        except SyntaxError:  # A grid of numbers is no Python at all, so `eval` refuses it too.
            return True
        except (ValueError, RecursionError, MemoryError):
            return False
        inert = (ast.Expression, ast.List, ast.Tuple, ast.Constant, ast.Load, ast.UnaryOp, ast.USub)
        return all(isinstance(node, inert) for node in ast.walk(expression))
    return True


def _settings(dataset: str, level: int | None, options: Mapping[str, object]) -> dict[str, object]:
    """Return the dataset's settings at a level of its own curriculum, with the user's options over them."""
    factory = import_extra("reasoning_gym.factory", "reasoning-gym")
    names = factory.DATASETS.keys() - {"composite"}  # Mix datasets with `tasks.sources` instead.
    if dataset not in names:
        raise ConfigError(f"Reasoning Gym has no dataset named '{dataset}'. {suggest(dataset, sorted(names))}")
    known = [field.name for field in dataclasses.fields(factory.DATASETS[dataset][1])]
    for option in options.keys() - known:
        raise ConfigError(f"Reasoning Gym's {dataset} has no option '{option}'. {suggest(option, known)}")
    if level is None:
        return dict(options)
    if not factory.has_curriculum(dataset):
        raise ConfigError(f"Reasoning Gym's {dataset} has no levels.")
    from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode

    curriculum = factory.create_curriculum(dataset)
    highest = max(len(attribute.levels) for attribute in curriculum.attributes.values()) - 1
    if level not in range(highest + 1):
        raise ConfigError(f"Reasoning Gym's {dataset} has the levels 0 to {highest}, not {level!r}.")
    curriculum.set_global_level(level)
    # By default, a level would include the tasks of all easier levels.
    config = curriculum.generate_configuration(context=DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND))
    defaults = vars(type(config)())
    return {name: value for name, value in vars(config).items() if value != defaults[name]} | dict(options)


def _as_literal(value: object) -> object:
    """Return a value whose `repr` is a Python literal. An object that has none becomes its text."""
    if isinstance(value, np.ndarray | np.generic):
        return _as_literal(value.tolist())
    if isinstance(value, dict):
        return {_as_literal(key): _as_literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_literal, value))
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


@functools.cache
def _create_dataset(dataset: str, settings_literal: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(dataset, **ast.literal_eval(settings_literal))


def _prepare(dataset: str, settings_literal: str) -> None:
    _create_dataset(dataset, settings_literal)


def _score(dataset: str, settings_literal: str, answer: str, entry: Mapping[str, object]) -> float:
    try:
        return float(_create_dataset(dataset, settings_literal).score_answer(answer, entry))
    except Exception:  # Some scorers raise on a malformed answer, which must not escape the penalty of a wrong one.
        return 0.0
