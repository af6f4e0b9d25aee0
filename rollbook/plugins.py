"""Find and build the components that a config names, such as algorithms, rewards and operators.

A spec names one by a built-in name, `module:object` or `file.py:object`. With options, it is `{name: ..., key: value}`.
"""

import difflib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollbook.errors import ConfigError, describe_failure, hide_passwords, suggest
from rollbook.utils import yaml12

BUILT_IN: dict[str, dict[str, str]] = {
    "algorithm": {
        "cispo": "trainer.algorithms.grpo_variants:CISPO",
        "dapo": "trainer.algorithms.grpo_variants:DAPO",
        "dpo": "trainer.algorithms.sft_dpo:DPO",
        "grpo": "trainer.algorithms.grpo:GRPO",
        "gspo": "trainer.algorithms.grpo_variants:GSPO",
        "opd": "trainer.algorithms.opd:OPD",
        "opmd": "trainer.algorithms.opmd:OPMD",
        "pairwise_opmd": "trainer.algorithms.opmd:PairwiseOPMD",
        "ppo": "trainer.algorithms.ppo:PPO",
        "rloo": "trainer.algorithms.grpo_variants:RLOO",
        "sft": "trainer.algorithms.sft_dpo:SFT",
    },
    "engine": {"torch": "engines:TorchEngineConfig", "vllm": "engines:VllmEngineConfig"},
    "env": {
        "alfworld": "envs.alfworld:AlfWorld",
        "openenv": "envs.openenv:OpenEnv",
        "textworld": "envs.textworld:TextWorld",
    },
    "function": {},
    "monitor": {"swanlab": "monitors:SwanLab", "tensorboard": "monitors:TensorBoard", "wandb": "monitors:Wandb"},
    "network": {"mahjong": "envs.mahjong.network:Network", "mlp": "policy.game:Mlp"},
    "operator": {
        "drop_duplicates": "operators.builtin:DropDuplicates",
        "drop_equal_rewards": "operators.builtin:DropEqualRewards",
        "drop_near_duplicates": "operators.near_duplicates:DropNearDuplicates",
        "drop_truncated": "operators.builtin:DropTruncated",
        "length_penalty": "operators.builtin:LengthPenalty",
        "mask_response_truncated": "operators.builtin:MaskResponseTruncated",
        "normalize_rewards": "operators.builtin:NormalizeRewards",
        "overlong_penalty": "operators.builtin:OverlongPenalty",
        "priority_from_spread": "operators.builtin:PriorityFromSpread",
        "reward_range": "operators.builtin:RewardRange",
    },
    "policy": {"game": "policy:GamePolicyConfig", "language": "policy:LanguagePolicyConfig"},
    "reward": {
        "code": "explorer.rewards:Code",
        "llm_judge": "explorer.rewards:LlmJudge",
        "math": "explorer.rewards:math",
        "reasoning_gym": "envs.reasoning_gym:Scorer",
        "reward_model": "explorer.rewards.reward_model:RewardModel",
        "trl": "explorer.rewards:Trl",
    },
    "sampler": {"curriculum": "data.curriculum:Curriculum"},
    "sandbox": {"bubblewrap": "sandbox.bubblewrap:Bubblewrap"},
    "storage": {
        "file": "buffer.storages:FileStorageConfig",
        "queue": "buffer.storages:QueueStorageConfig",
        "sql": "buffer.storages:SqlStorageConfig",
    },
    "strategy": {
        "fifo": "buffer.sampling:Fifo",
        "lfu": "buffer.sampling:Lfu",
        "lru": "buffer.sampling:Lru",
        "priority": "buffer.sampling:Priority",
        "random": "buffer.sampling:Random",
    },
    "tasks": {
        "alfworld": "envs.alfworld:games",
        "huggingface": "data.readers:huggingface",
        "reasoning_gym": "envs.reasoning_gym:tasks",
        "seeds": "data.readers:seeds",
        "textworld_walkthroughs": "envs.textworld:walkthroughs",
    },
    "tool": {"mcp": "envs.mcp:Mcp", "python": "sandbox.python_tool:Python"},
    "workflow": {
        "agent": "explorer.workflows.agent:Agent",
        "environment": "explorer.workflows:Environment",
        "mahjong": "envs.mahjong.workflow:Mahjong",
        "pettingzoo": "envs.pettingzoo:PettingZoo",
        "single_turn": "explorer.workflows:single_turn",
        "tool_agent": "explorer.workflows:ToolAgent",
    },
}
_ARGUMENT_COUNTS = {"operator": 1, "reward": 2, "sampler": 3, "workflow": 2}  # the positional arguments passed
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}
SUPPLIED = {  # the keywords that are passed to functions that declare them
    "operator": ("task", "state", "metrics", "add_group"),
    "reward": ("messages", "records", "reasoning", "content"),
    "tool": ("task",),
}

COPIES = "ROLLBOOK_PLUGIN_COPIES"  # the environment variable for the root folder of plugin files copied by Ray

Spec = str | Mapping[str, Any]


class Options(BaseModel):
    """The base class of config sections and built-in components. It is frozen, and rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )


class CallOptions(Options):
    """The options of any operator that tell Rollbook how to call it. The operator does not receive them."""

    concurrency: int = Field(1, ge=1, strict=True)  # calls at once
    batch: int | None = Field(None, ge=1, strict=True)  # groups per call, which then takes and returns a list
    retries: int | None = Field(None, ge=0, strict=True)  # The default is `explorer.retries`.


def split_call_options(target: object, options: Mapping[str, Any]) -> tuple[CallOptions, dict[str, Any]]:
    """Separate an operator's call options from the options that it receives, which are all that it accepts."""
    parameters = list(inspect.signature(target).parameters.values()) if callable(target) else []
    first_option = 0 if inspect.isclass(target) else _ARGUMENT_COUNTS["operator"]
    declared = [parameter.name for parameter in parameters[first_option:]]
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if inspect.isclass(target) and issubclass(target, BaseModel):  # Its signature is `**data` until it is first used.
        declared += target.model_fields
        accepts_any = target.model_config.get("extra") == "allow"
    if accepts_any:
        return CallOptions(), dict(options)
    for_rollbook = {key: options[key] for key in CallOptions.model_fields if key in options and key not in declared}
    return CallOptions(**for_rollbook), {key: value for key, value in options.items() if key not in for_rollbook}


def split(kind: str, spec: Spec) -> tuple[str, dict[str, Any]]:
    """Return a spec's name and options. A built-in name is normalized, so `GRPO` becomes `grpo`."""
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise ConfigError(f"Write the {kind} as a name, or as {{name: ..., option: value}}, not as {spec!r}.")
    if ":" in name:
        return name, options
    for known in BUILT_IN[kind]:
        if known.replace("_", "") == name.lower().replace("_", ""):
            return known, options
    nearest = f"{suggest(name, BUILT_IN[kind])} " if BUILT_IN[kind] else ""
    raise ConfigError(f"There is no {kind} named '{name}'. {nearest}Name your own as file.py:object.")


def build(kind: str, spec: Spec) -> Any:
    """Build a component. A class is instantiated with the options, and a function has them bound as keywords."""
    target, options = check(kind, spec)
    if not inspect.isclass(target):
        return functools.partial(target, **options) if options else target
    try:
        return target(**options)
    except Exception as error:
        raise ConfigError(f"The {kind} {label(kind, spec)} failed to start: {describe_failure(error)}") from error


def check(kind: str, spec: Spec) -> tuple[Any, dict[str, Any]]:
    """Return a component's class or function and its checked options, without running a costly constructor."""
    name, options = split(kind, spec)
    target = _find(name if ":" in name else f"rollbook.{BUILT_IN[kind][name]}")
    if kind == "reward" and _has_trl_signature(target, batch=False):
        check("function", {"name": name} | {key: value for key, value in options.items() if key != "conversational"})
        return target, options
    try:
        if kind == "operator":
            _, options = split_call_options(target, options)
        may_connect = kind == "tool" and not getattr(target, "__module__", "").startswith("rollbook.")
        if inspect.isclass(target) and issubclass(target, BaseModel) and not may_connect:
            target(**options)
        elif callable(target):
            _check_call(kind, target, options)
        elif options or kind in (*_ARGUMENT_COUNTS, "env", "function", "tasks", "tool"):
            raise TypeError("it is neither a function nor a class.")
    except ValidationError as error:
        raise ConfigError(f"The {kind} {label(kind, spec)}: {explain(error, target)}") from error
    except TypeError as error:
        raise ConfigError(f"The {kind} {label(kind, spec)}: {error}") from error
    return target, options


def adapt_reward(spec: Spec, batch: bool | None) -> Spec:
    """Wrap the spec of a reward with TRL's signature in the built-in `trl` adapter. Return other specs unchanged."""
    name, options = split("reward", spec)
    target, _ = check("reward", spec)
    if not _has_trl_signature(target, getattr(target, "batch", False) if batch is None else batch):
        return spec
    conversational = options.pop("conversational", None)
    return {"name": "trl", "function": {"name": name, **options}, "conversational": conversational}


def label(kind: str, spec: Spec) -> str:
    """Return the short name under which a component appears in SQL, metrics and messages."""
    return split(kind, spec)[0].rpartition(":")[2]


def explain(
    error: ValidationError, model: type[BaseModel], translate: Callable[[str, object], str | None] | None = None
) -> str:
    """Format a pydantic error as one line per mistake, each naming its key.

    `translate` may return the right key for an unknown key and its value, which is better than a similar spelling.
    """
    lines = []
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        key, message = ".".join(path), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            right_key = translate and translate(key, problem["input"])
            advice = f"Did you mean '{right_key}'?" if right_key else _suggest_key(path, _dotted_keys(model))
            lines.append(f"Unknown key '{key}'. {advice}")
        elif problem["type"] == "missing":
            lines.append(f"'{key}' is required.")
        elif problem["type"] == "value_error":
            lines.append(f"{key}: {message}" if key else message)
        else:
            lines.append(f"{key}: {message}, not {hide_passwords(repr(problem['input'])):.80}.")
    return "\n".join(lines)


def _suggest_key(path: list[str], known_keys: list[str]) -> str:
    """Suggest a similar key in the same section, or else the same key in another section."""
    key, name = ".".join(path), path[-1]
    elsewhere = [other for other in known_keys if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in known_keys if other.split(".")[:-1] == path[:-1]]
    if elsewhere and not difflib.get_close_matches(name, siblings, cutoff=0.85):
        return f"Did you mean '{difflib.get_close_matches(key, elsewhere, n=1, cutoff=0)[0]}'?"
    return suggest(name, siblings, key.removesuffix(name))


def _dotted_keys(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for field_type in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(field_type) and issubclass(field_type, BaseModel):
                keys += [f"{name}.{key}" for key in _dotted_keys(field_type)]
    return keys


def _has_trl_signature(target: object, batch: bool) -> bool:
    """Guess from a reward's parameters whether it was written for TRL.

    TRL passes everything by keyword, whereas Rollbook passes a response, or a batch of them, and then the task.
    """
    if not callable(target):
        return False
    is_class = inspect.isclass(target)
    parameters = list(inspect.signature(target.__call__ if is_class else target).parameters.values())[is_class:]
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    names = [parameter.name for parameter in parameters]
    if names[:1] == ["completions"] and len(names) - takes_any_keyword > 1:  # A Rollbook reward may use this name too.
        signs_of_rollbook = (batch, names[1] == "task", not takes_any_keyword)
        return sum(signs_of_rollbook) < 2
    if names[1:2] == ["task"] and names[0] not in _TRL_ARGUMENTS and "completions" not in names:
        return False  # `prompts` is then one of its options.
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    return bool(_TRL_ARGUMENTS & {*names[:1], *required}) or (takes_any_keyword and len(names) == 1)


def _check_call(kind: str, target: Callable[..., object], options: Mapping[str, object]) -> None:
    """Raise TypeError unless `target` can be called with Rollbook's arguments and these options."""
    signature, is_class = inspect.signature(target), inspect.isclass(target)
    argument_count = 0 if is_class else _ARGUMENT_COUNTS.get(kind, 0)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        known = list(signature.parameters)[argument_count:]
        for option in options.keys() - known:
            raise TypeError(f"Unknown key '{option}'. {suggest(option, known)}")
    for option, value in options.items():
        if isinstance(value, str) and _is_mistyped(kind, signature.parameters.get(option), value):
            raise TypeError(yaml12.mistyped_option_message(option, value))
    is_supplied_later = is_class and kind != "tool"  # Only a tool class gets its task through the constructor.
    keywords = [] if is_supplied_later else list(signature.parameters)[argument_count:]
    supplied = {name: None for name in SUPPLIED.get(kind, ()) if name in keywords}
    bind = signature.bind_partial if kind in ("tool", "function") and not is_class else signature.bind
    try:
        bind(*[None] * argument_count, **{**supplied, **options})
    except TypeError as error:
        raise TypeError(f"{error}; Rollbook passes {argument_count} argument(s) and then the options.") from error


def _is_mistyped(kind: str, parameter: inspect.Parameter | None, text: str) -> bool:
    """Return whether a boolean or numeric option got a string such as `no`, which only YAML 1.1 would convert."""
    if parameter is None:  # Factories such as `gymnasium.make` pass their keyword arguments on unchecked.
        return kind == "env" and text in yaml12.FALSE_IN_1_1
    if parameter.annotation is parameter.empty:
        takes_no_text = isinstance(parameter.default, bool | int | float)
    else:
        names = set(re.findall(r"\w+", str(parameter.annotation)))
        takes_no_text = not names & {"str", "Literal"} and bool(names & {"bool", "int", "float"})
    return takes_no_text and yaml12.looks_typed(text)


def _find(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    try:
        module = _load_file(on_this_machine(source)) if source.endswith(".py") else importlib.import_module(source)
    except ConfigError:  # This one, for a missing extra for example, already says what to do.
        raise
    except Exception as error:
        raise ConfigError(f"Cannot load {source}: {describe_failure(error)}") from error
    if not hasattr(module, attribute):
        public = [member for member in vars(module) if not member.startswith("_")]
        raise ConfigError(f"{source} has no '{attribute}'. {suggest(attribute, public)}")
    return getattr(module, attribute)


def on_this_machine(source: str) -> Path:
    """Return the path of a plugin file, or of the copy that the Ray launcher has made on this machine."""
    path = Path(source).absolute()
    copy = Path(os.environ.get(COPIES, "/"), path.relative_to("/"))
    return (copy if copy.exists() else path).resolve()


@functools.cache
def _load_file(path: Path) -> ModuleType:
    name = f"rollbook_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # This lets the file import its neighbors.
    spec.loader.exec_module(module)
    return module
