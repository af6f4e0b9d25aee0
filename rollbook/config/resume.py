"""Which settings may change when a run is resumed.

Some change freely, because no stored result depends on them. The others are stored with the run. Of those, the ones
that the training log can honour may change too, and each change is logged with its step. The first step fixes the rest.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollbook import plugins
from rollbook.config.schema import COMPONENTS, Config

SECTIONS_BY_ROLE = {
    "explorer": ("model", "tasks", "explorer", "evaluation"),
    "trainer": ("model", "trainer"),
}
_FREE = {
    "tasks": ("path", "eval_path", "epochs"),  # Task files are compared by their content instead of their path.
    "evaluation": ("every", "best_metric", "greater_is_better", "patience"),
    "explorer": (
        "engine",
        "device",
        "concurrency",
        "max_failed_tasks",
        "timeout",
        "reward_timeout",
        "retries",
        "shared_loop",
    ),
    "trainer": (
        "steps",
        "device",
        "micro_batch_tokens",
        "gradient_checkpointing",
        "save_every",
        "keep_checkpoints",
        "offload_optimizer",
        "max_logprob_gap",
        "max_zero_advantage_steps",
    ),
}
_FREE_REWARD_OPTIONS = ("workers", "url", "api_key_env", "concurrency", "timeout", "retries")
_DATASET_KEYS = ("tasks.sources", "evaluation.sets", "trainer.expert")

Settings = Mapping[str, Any]  # stored settings, by dotted key

# A step that is redone needs the values that these keys of `trainer` had at that step.
_STEP_KEYS = (
    "algorithm",
    "mini_batches",
    "epochs",
    "learning_rate",
    "warmup_steps",
    "schedule",
    "decay_steps",
    "weight_decay",
    "max_grad_norm",
)
# These only decide what goes into records and batches, and the log holds both.
_RECORD_KEYS = (
    "model.max_model_len",
    "model.max_prompt_tokens",
    "model.max_response_tokens",
    "model.chat_template_kwargs",
    "model.trust_remote_code",
    "tasks.candidates",
    "trainer.groups_per_step",
)


def resume_invariants(config: Config, role: str) -> dict[str, Any]:
    """Return the settings that the explorer's or the trainer's stored work depends on, by dotted key."""
    invariants: dict[str, Any] = {"seed": config.seed}
    for section_name in SECTIONS_BY_ROLE[role]:
        section = getattr(config, section_name)
        # Nested settings are compared whole. Leaving out their defaults keeps them equal when a release adds a key.
        values = section.model_dump(mode="json") | section.model_dump(mode="json", exclude_defaults=True)
        for name, value in values.items():
            if name in _FREE.get(section_name, ()):
                continue
            key = f"{section_name}.{name}"
            if key in COMPONENTS and value is not None:
                invariants[key] = canonical_spec(COMPONENTS[key], value)
            else:
                invariants[key] = _without_folders(_without_paths(value)) if key in _DATASET_KEYS else value
    return invariants


def canonical_spec(kind: str, spec: plugins.Spec) -> Any:
    """Reduce a component's spec to its name and options, so that it is the same wherever its file is."""
    if isinstance(spec, list):
        return [canonical_spec(kind, item) for item in spec]
    name, options = map(_without_folders, plugins.split(kind, spec))
    if kind == "reward":
        options = {key: value for key, value in options.items() if key not in _FREE_REWARD_OPTIONS}
    return {"name": name, **options} if options else name


def can_change(key: str, old: Any, new: Any, settings: Settings) -> bool:
    """Return whether a stored setting may change after the first step. `settings` are all the new values."""
    section, _, name = key.partition(".")
    match key:
        case "trainer.algorithm":
            return _can_redo_with(old, new)
        case "trainer.expert":
            return _differ_only_in(old, new, "weight", "groups_per_step")
        case "model.lora":
            return _differ_only_in(old, new, "merge")
        case "model.chat_template":  # With LoRA, the template decides which embeddings train.
            return settings.get("model.lora") is None
        case "tasks.sampler":  # Without a sampler, groups are numbered by epoch and not by visit.
            return old is not None and new is not None
    return section in ("explorer", "evaluation") or key in _RECORD_KEYS or (section == "trainer" and name in _STEP_KEYS)


def with_step_settings(trainer: Mapping[str, Any], logged: Settings) -> dict[str, Any]:
    """Return a config's `trainer` section with the values that a logged step was trained with."""
    section = dict(trainer) | {name: logged[key] for name in _STEP_KEYS if (key := f"trainer.{name}") in logged}
    if canonical_spec("algorithm", section["algorithm"]) == canonical_spec("algorithm", trainer["algorithm"]):
        section["algorithm"] = trainer["algorithm"]
    else:  # The log names a user's file without its folder.
        text = json.dumps(section["algorithm"])
        for path in _files_in(trainer["algorithm"]):
            text = text.replace(f'"{path.rpartition("/")[2]}:', f'"{path}:')
        section["algorithm"] = json.loads(text)
    if (expert := logged.get("trainer.expert")) and trainer.get("expert"):
        section["expert"] = expert | {"path": trainer["expert"]["path"]}
    return section


def _can_redo_with(old: plugins.Spec, new: plugins.Spec) -> bool:
    """Return whether a trainer that is set up for the algorithm `new` can still redo the steps of `old`."""
    (old_name, old_options), (new_name, new_options) = plugins.split("algorithm", old), plugins.split("algorithm", new)
    if old_options.get("teacher") != new_options.get("teacher") or _files_in(old) != _files_in(new):
        return False
    if old_name == new_name:
        return True
    if ":" in old_name + new_name:  # Only built-in algorithms can be compared without their code.
        return False
    old_class, new_class = (plugins.check("algorithm", spec)[0] for spec in (old, new))
    return (old_class.purpose, old_class.needs_values) == (new_class.purpose, new_class.needs_values)


def _files_in(spec: plugins.Spec) -> set[str]:
    """Return the file of every `file.py:object` in a spec, as JSON spells it."""
    return set(re.findall(r'"([^"]*\.py):\w+"', json.dumps(spec)))


def _differ_only_in(old: Settings | None, new: Settings | None, *names: str) -> bool:
    ignored = dict.fromkeys(names)
    return old is not None and new is not None and {**old, **ignored} == {**new, **ignored}


def _without_paths(datasets: Any) -> Any:
    if isinstance(datasets, list):
        return [_without_paths(dataset) for dataset in datasets]
    return datasets and {key: value for key, value in datasets.items() if key != "path"}


def _without_folders(value: Any) -> Any:
    """Shorten every `/folder/file.py:object` in nested settings to `file.py:object`."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return re.sub(r"^/.*/(?=[^/]*\.py:\w+$)", "", value) if isinstance(value, str) else value
