"""Refuse text that Rollbook would take literally, where its author clearly meant a variable, a boolean or a number."""

import inspect
import os
import re
from pathlib import Path

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.utils import yaml12

_BRACED = re.compile(r"(?<!\\)\$\{[A-Za-z_.][^{}]*\}")  # as in a shell, OmegaConf and Hydra
_BARE = re.compile(r"\$(?:[A-Za-z_(]\w*|\{[^/]*)")
_FREE_TEXT = re.compile(r"prompt|template|rubric|instruction|text|format|prefix|suffix|pattern|stop|where|query|sql")


def refuse_variable(key: str, text: str, base: Path, is_path: bool) -> None:
    """Prompts, templates, SQL and other prose may hold `${...}`, and so may the name of a file that exists."""
    if is_path:
        variable = _BRACED.search(text) or _BARE.search(text)
        if variable and os.path.exists(base / text):
            return
    else:
        variable = _BRACED.search(text)
        is_prose = variable and re.search(r"\s", _BRACED.sub("", text))
        if is_prose or _FREE_TEXT.search(key.rpartition(".")[2]):
            return
    if variable:
        raise ConfigError(
            f"{key} holds the variable {variable[0]}, and Rollbook does not expand variables. Write the value out, or "
            f'let the shell expand it in an override, such as run_dir="$SCRATCH/runs/a". '
            "A PostgreSQL password can go in PGPASSWORD."
        )


def refuse_mistyped_options(kind: str, spec: plugins.Spec) -> None:
    """Pydantic converts the options of built-in components, except for those that they pass on to other libraries."""
    target, options = plugins.check(kind, spec)
    if inspect.isclass(target) and issubclass(target, plugins.Options):
        for key in ("arguments", "processor"):
            for name, value in options.get(key, {}).items():
                if value in yaml12.FALSE_IN_1_1:
                    raise ConfigError(f"The {kind} {plugins.label(kind, spec)}: {yaml12.mistyped(name, value)}")
