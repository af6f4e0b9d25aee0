"""The settings that cannot change when a run is resumed. That is all of them, except the ones listed here."""

import re
from typing import Any

from rollbook import plugins
from rollbook.config.schema import COMPONENTS, Config

SECTIONS_BY_ROLE = {
    "explorer": ("model", "tasks", "explorer", "evaluation"),
    "trainer": ("model", "trainer"),
}
_MAY_CHANGE = {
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
_REWARD_OPTIONS_THAT_MAY_CHANGE = ("workers", "url", "api_key_env", "concurrency", "timeout", "retries")
_DATASET_KEYS = ("tasks.sources", "evaluation.sets", "trainer.expert")


def resume_invariants(config: Config, role: str) -> dict[str, Any]:
    """Return the settings that the explorer's or the trainer's stored work depends on, by dotted key."""
    invariants: dict[str, Any] = {"seed": config.seed}
    for section_name in SECTIONS_BY_ROLE[role]:
        section = getattr(config, section_name)
        # Nested settings are compared whole. Leaving out their defaults keeps them equal when a release adds a key.
        values = section.model_dump(mode="json") | section.model_dump(mode="json", exclude_defaults=True)
        for name, value in values.items():
            if name in _MAY_CHANGE.get(section_name, ()):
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
        options = {key: value for key, value in options.items() if key not in _REWARD_OPTIONS_THAT_MAY_CHANGE}
    return {"name": name, **options} if options else name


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
