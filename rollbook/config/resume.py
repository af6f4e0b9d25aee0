"""Which settings a run is tied to. All are, except those listed here as free to change on resume."""

import re
from typing import Any

from rollbook import plugins
from rollbook.config.schema import COMPONENTS, Config

SECTIONS = {"explorer": ("model", "tasks", "explorer", "evaluation"), "trainer": ("model", "trainer")}
FREE = {
    *("tasks.path", "tasks.eval_path", "tasks.epochs", "evaluation.every"),  # task files are pinned by their content
    *("explorer.engine", "explorer.device", "explorer.concurrency", "explorer.max_failed_tasks"),
    *("explorer.timeout", "explorer.reward_timeout", "explorer.retries", "explorer.shared_loop"),
    *("trainer.steps", "trainer.device", "trainer.micro_batch_tokens", "trainer.gradient_checkpointing"),
    *("trainer.save_every", "trainer.keep_checkpoints", "trainer.offload_optimizer"),
    *("trainer.max_logprob_gap", "trainer.max_zero_advantage_steps"),
}
WITH_SETS = ("tasks.sources", "evaluation.sets", "trainer.expert")
FREE_OPTIONS = {"reward": ("workers", "url", "api_key_env", "concurrency", "timeout", "retries")}


def resume_invariants(config: Config, role: str) -> dict[str, Any]:
    """The settings that one side's stored work depends on, by key."""
    pinned: dict[str, Any] = {"seed": config.seed}
    for section in SECTIONS[role]:
        own = getattr(config, section)
        # Nested settings are compared whole. Without their defaults, they stay the same when a release adds a key.
        for name, value in (own.model_dump(mode="json") | own.model_dump(mode="json", exclude_defaults=True)).items():
            key = f"{section}.{name}"
            if key in COMPONENTS and key not in FREE and value is not None:
                pinned[key] = canonical_spec(COMPONENTS[key], value)
            elif key not in FREE:
                pinned[key] = _without_folders(_without_paths(value)) if key in WITH_SETS else value
    return pinned


def canonical_spec(kind: str, spec: plugins.Spec) -> Any:
    """A component by its name and options, whichever folder its file is in."""
    if isinstance(spec, list):
        return [canonical_spec(kind, each) for each in spec]
    name, options = map(_without_folders, plugins.split(kind, spec))
    options = {key: value for key, value in options.items() if key not in FREE_OPTIONS.get(kind, ())}
    return {"name": name, **options} if options else name


def _without_paths(sets: Any) -> Any:
    if isinstance(sets, list):
        return [_without_paths(each) for each in sets]
    return sets and {key: value for key, value in sets.items() if key != "path"}


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return re.sub(r"^/.*/(?=[^/]*\.py:\w+$)", "", value) if isinstance(value, str) else value
