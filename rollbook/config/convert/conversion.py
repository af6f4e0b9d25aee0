"""The state of one conversion: the other system's settings that are still unread, and Rollbook's so far."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from rollbook.config.foreign_keys import SAME_MEANING, flatten
from rollbook.errors import hide_passwords
from rollbook.utils import yaml12

TODO = "TODO"  # This stands in for a value that the user must supply. A run refuses it, because it names nothing.
UNKNOWN = "<computed when the script runs>"
AGGREGATES = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "episode_mean",
    "seq-mean-token-sum": "episode_sum",
    "seq-mean-token-sum-norm": "episode_sum",  # It also divides by a constant, which only rescales the gradient.
}
KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}

_INTERPOLATION = re.compile(r"\$\{(oc\.env:)?([\w.]+)(?:,([^${}]*))?\}")
_SECRET_KEY = re.compile(r"(?i)(api_?key|_token|secret|password)\b|env_vars")
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",  # Its minimum is another key, which is reported.
}


class Conversion:
    def __init__(self, system: str, settings: Mapping[str, object], defaults: Mapping[str, object]) -> None:
        """`defaults` are the other system's. A key that a config leaves out, or sets to null, has its default."""
        self.system = system
        self.settings: dict[str, Any] = {}  # Rollbook's config
        self.files: dict[str, str] = {}  # the text of other files that the config needs, by name
        self.to_check: list[str] = []  # what was carried over only approximately
        self.not_carried: list[str] = []
        self.not_needed: list[str] = []  # the keys for speed, hardware and logging
        self.last_read = ""
        self._defaults = defaults
        self._written = flatten(settings)
        values = {key: self._interpolate(value) for key, value in self._written.items()}
        self._unread = {key: value for key, value in values.items() if value is not None}

    def take(self, key: str, default: object = None) -> Any:
        """Read one of the other system's values, or a whole section of them. It then counts as carried over."""
        self.last_read = key
        inner_keys = [inner for inner in self._unread if inner.startswith(f"{key}.")]
        if inner_keys:
            return {inner.removeprefix(f"{key}."): self.take(inner) for inner in inner_keys}
        value = self._unread.pop(key, None)
        if UNKNOWN in str(value):
            self.drop(key, value, "Its value could not be worked out from the file.")
            value = None
        return self._defaults.get(key, default) if value is None else value

    def take_items(self, key: str) -> list[str]:
        """Split a list of sections into numbered keys, which `take` can read. Return the prefix of each section."""
        prefixes = []
        self.last_read = key
        items: Any = self._unread.pop(key, None) or []
        for index, item in enumerate(items):
            prefixes.append(f"{key}.{index}")
            self._unread |= {name: value for name, value in flatten(item, prefixes[-1]).items() if value is not None}
        return prefixes

    def has(self, key: str) -> bool:
        return any(f"{unread}.".startswith(f"{key}.") for unread in self._unread)

    def choose(self, key: str, choices: Mapping[Any, Any], default: object = None) -> Any:
        """Read a value and translate it. One that has no translation is reported, and gives None."""
        value = self.take(key, default)
        if value not in choices and value is not None:
            self.drop(key, value, "Rollbook has no equivalent.")
        return choices.get(value)

    def set(self, key: str, value: object) -> None:
        """Set a Rollbook key, unless the value is None."""
        if value is None:
            return
        *sections, name = key.split(".")
        parent = self.settings
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value

    def get(self, key: str) -> Any:
        return flatten(self.settings).get(key)

    def drop(self, key: str, value: object, reason: str = "") -> None:
        text = json.dumps(value, default=str)
        text = "(it may hold a secret)" if _SECRET_KEY.search(f"{key} {text}") else hide_passwords(text)
        self.not_carried.append(f"{key}: {text[:97] + '...' if len(text) > 100 else text}  {reason}".strip())

    def copy_keys_with_same_meaning(self) -> None:
        for their_key, our_key in SAME_MEANING[self.system].items():
            self.set(our_key, self.take(their_key))

    def add_operator(self, operator: object) -> None:
        self.settings.setdefault("operators", []).append(operator)

    def set_monitors(self, names: object) -> None:
        names = names if isinstance(names, list) else [names]
        self.set("monitors", [name for name in ("tensorboard", "wandb", "swanlab") if name in names] or None)

    def set_schedule(self, key: str, warmup_steps: int, warmup_ratio: float) -> None:
        self.set("trainer.schedule", self.choose(key, _SCHEDULES))
        if warmup_steps > 0:
            self.set("trainer.warmup_steps", warmup_steps)
        elif warmup_ratio and (steps := self.get("trainer.steps")):
            self.set("trainer.warmup_steps", round(warmup_ratio * steps))
        elif warmup_ratio:
            self.drop("the warm-up ratio", warmup_ratio, "Set trainer.warmup_steps to that share of the run's steps.")

    def set_schedule_from_optimizer(self, section: str) -> None:
        """Read the schedule from an optimizer section, whose keys are the same in verl and Trinity-RFT."""
        schedule_key = "warmup_style" if self.has(f"{section}.warmup_style") else "lr_scheduler_type"
        warmup_steps = self.take(f"{section}.lr_warmup_steps", 0)
        warmup_ratio = self.take(f"{section}.lr_warmup_steps_ratio", 0)
        self.set_schedule(f"{section}.{schedule_key}", warmup_steps, warmup_ratio)

    def set_algorithm(self, name: str | None, options: Mapping[str, object]) -> None:
        chosen = {option: value for option, value in options.items() if value is not None}
        self.set("trainer.algorithm", {"name": name, **chosen} if name else TODO)
        if name == "ppo":
            self.to_check.append("Rollbook's PPO has a value head on the policy, not a separate critic model.")

    def set_datasets(self, training: Sequence[dict[str, Any]], held_out: Sequence[dict[str, Any]]) -> None:
        """Each dataset has a `path`, and may have a `name` and its own columns, workflow and reward."""
        datasets = [*training, *held_out]
        for number, dataset in enumerate(datasets, 1):
            name = re.sub(r"[^\w.-]", "_", str(dataset.pop("name", None) or "set"), flags=re.ASCII)[:50]
            is_unique = name not in ("set", "expert", *(earlier["name"] for earlier in datasets[: number - 1]))
            dataset["name"] = name if is_unique else f"{name}_{number}"
        for key, list_key, chosen in (("path", "tasks.sources", training), ("eval_path", "evaluation.sets", held_out)):
            if len(chosen) == 1 and chosen[0].keys() == {"name", "path"}:
                self.set(f"tasks.{key}", chosen[0]["path"])
            else:
                self.set(list_key, [{"name": dataset["name"], **dataset} for dataset in chosen] or None)
        if not training:
            self.set("tasks.path", TODO)
        if len(training) > 1:
            self.to_check.append("tasks.sources are drawn equally often. To pool them, set each weight to its size.")

    def finish(self, no_effect_on_results: re.Pattern[str]) -> None:
        """Add what all three systems have in common, and report every key that nothing has read."""
        self.set("model.path", self.get("model.path") or TODO)
        self.set("explorer.truncated_reward", 0.0)
        self.to_check.append(
            f"{self.system} scores a truncated response like any other. Rollbook gives it explorer.truncated_reward "
            "instead, so set that to the lowest score of your reward."
        )
        for key, value in self._unread.items():
            if no_effect_on_results.search(key):
                self.not_needed.append(key)
            elif value not in ([], "") and value != self._defaults.get(key):
                self.drop(key, value)

    def _interpolate(self, value: object, depth: int = 0) -> object:
        """Resolve OmegaConf's `${oc.env:NAME,default}` and `${another.key}`, as Hydra and Trinity-RFT would."""
        if isinstance(value, dict):
            return {name: self._interpolate(item, depth) for name, item in value.items()}
        if isinstance(value, list):
            return [self._interpolate(item, depth) for item in value]
        if not isinstance(value, str) or "${" not in value:
            return value

        def resolve(match: re.Match[str]) -> object:
            is_environment, name, default = match.groups()
            if is_environment:
                return os.environ.get(name, UNKNOWN if default is None else default.strip(" '\""))
            return self._interpolate(self._written.get(name, self._defaults.get(name, UNKNOWN)), depth + 1)

        if depth > 8 or len(value) > 10_000:  # A key may refer to itself.
            return UNKNOWN
        if whole := _INTERPOLATION.fullmatch(value):
            resolved = resolve(whole)
            return typed(resolved) if whole[1] and isinstance(resolved, str) else resolved
        text = _INTERPOLATION.sub(lambda match: str(resolve(match)), value, count=3)
        return self._interpolate(text, depth + 1) if text != value else UNKNOWN


def local_path(path: str) -> str:
    """Make a path absolute, since the other systems read it from the working directory. A Hub name is unchanged."""
    is_local = os.path.exists(path) or path.startswith(".") or bool(re.search(r"\.(parquet|jsonl?|csv|py)$", path))
    return os.path.abspath(path) if is_local and not path.startswith("~") else path


def positive(number: float | None) -> float | None:
    """Return None for the 0 or -1 with which the other systems turn a setting off."""
    return number if number and number > 0 else None


def typed(text: str) -> object:
    """Read the text of an option or an environment variable as the number, boolean or list that it spells."""
    try:
        value = yaml.load(text, yaml12.Loader) if "*" not in text else text  # An alias could expand without bound.
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
    return text if isinstance(value, dict) and not text.startswith("{") else value
