"""Convert a Trinity-RFT config. The defaults are those of Trinity-RFT 0.6.0."""

import os
import re
from typing import Any

from rollbook.config.convert.conversion import AGGREGATES, KL_ESTIMATORS, TODO, Conversion, local_path, positive

INPUT = "buffer.explorer_input"
LOSS_ARGUMENTS = "algorithm.policy_loss_fn_args"

DEFAULTS: dict[str, object] = {
    "mode": "both",
    "algorithm.algorithm_type": "ppo",
    "algorithm.optimizer.lr": 1e-6,
    "algorithm.optimizer.weight_decay": 0.01,
    "algorithm.optimizer.lr_scheduler_type": "constant",
    "algorithm.optimizer.betas": [0.9, 0.999],
    "algorithm.kl_penalty_fn": "none",
    "algorithm.entropy_loss_fn": "default",
    "algorithm.sample_strategy": "default",
    f"{LOSS_ARGUMENTS}.clip_ratio_c": 3.0,
    "buffer.batch_size": 1,
    "buffer.total_epochs": 1,
    "explorer.eval_interval": 100,
    "explorer.rollout_model.seed": 42,
    "synchronizer.sync_interval": 1,
    "synchronizer.sync_style": "fixed",
}
NO_EFFECT_ON_RESULTS = re.compile(
    r"^(project|group|name|checkpoint_root_dir|continue_from_checkpoint|ray_namespace|cluster|log|monitor)\b"
    r"|^explorer\.(name|runner_|env_vars|eval_on_startup|dynamic_timeout|max_repeat|concurrent_mode)"
    r"|rollout_model\.(engine_|\w+_parallel_size|enable_|enforce_eager|dtype|gpu_memory|use_v1|\w+_parser)"
    r"|^synchronizer\.(sync_method|sync_timeout|wait_for)|storage_type|enable_progress_bar|\.logprobs$"
    r"|experience_buffer\.(name|path|capacity|max_read_timeout)|experience_pipeline\.(save_input|input_save_path)"
    r"|^trainer\.(name|trainer_type|trainer_strategy|use_|max_token_len|ulysses|\w+offload|save_\w+y|megatron|enable_)"
)

# By algorithm_type: Rollbook's algorithm, and Trinity-RFT's default repeat_times and kl_loss_fn.
_ALGORITHMS = {
    "ppo": ("ppo", 1, "k2"),
    "grpo": ("grpo", 2, "k2"),
    "multi_step_grpo": ("grpo", 8, "k2"),
    "dapo": ("grpo", 16, "none"),
    "gspo": ("gspo", 2, "k2"),
    "cispo": ("cispo", 2, "k2"),
    "rloo": ("rloo", 2, "k2"),
    "opmd": ("opmd", 2, "k2"),
}
_ONE_TURN_WORKFLOW = re.compile(r"(async_)?(simple|math|math_boxed|math_eval)_workflow")
_MATH_REWARDS = (None, "math_reward", "math_boxed_reward", "math_dapo_reward", "accuracy_reward")
# By operator: Rollbook's operator, and its name for the argument `threshold`.
_OPERATORS = {
    "mask_response_truncated": ("mask_response_truncated", None),
    "dapo_dynamic_sampling": ("drop_equal_rewards", None),
    "reward_std_filter": ("drop_equal_rewards", None),
    "reward_filter": ("reward_range", "min"),
}


def is_for_rl(config: Conversion) -> bool:
    return config.has(INPUT) or config.has("algorithm")


def convert(config: Conversion) -> None:
    config.copy_keys_with_same_meaning()
    _convert_lengths(config)
    _convert_algorithm(config)
    _convert_tasks(config)
    _convert_operators(config)
    prompts, responses = config.take("buffer.batch_size"), config.take("buffer.train_batch_size")
    group_size = config.get("explorer.group_size")
    config.set("trainer.groups_per_step", max(1, responses // group_size) if responses else prompts)
    config.set("trainer.steps", config.take("trainer.total_steps") or config.take("buffer.total_steps"))
    epochs = config.take("buffer.total_epochs")
    config.set("tasks.epochs", None if config.get("trainer.steps") else epochs)
    config.set_schedule_from_optimizer("algorithm.optimizer")
    config.set("trainer.save_every", positive(config.take("trainer.save_interval")))
    config.set("trainer.keep_checkpoints", positive(config.take("trainer.max_checkpoints_to_keep")))
    config.set_monitors(config.take("monitor.monitor_type"))
    offset = config.take("synchronizer.sync_offset")
    staleness = config.take("algorithm.sample_strategy_args.max_staleness")
    if offset or staleness:
        config.set("sync.max_staleness", max(config.get("sync.interval") - 1 + (offset or 0), staleness or 0))
    for lora in config.take_items("model.lora_configs")[:1]:
        config.take(f"{lora}.name")
        config.set("model.lora.rank", config.take(f"{lora}.lora_rank", 32))
        config.set("model.lora.alpha", config.take(f"{lora}.lora_alpha", 32))
        config.set("model.lora.targets", config.take(f"{lora}.target_modules"))


def _convert_lengths(config: Conversion) -> None:
    """Trinity-RFT derives the limits that a config leaves out from those that it sets."""
    names = ("max_model_len", "max_prompt_tokens", "max_response_tokens")
    total, prompt, response = (config.take(f"model.{name}") for name in names)
    if total and not prompt:
        prompt = total - min(response, total - 1) if response else total // 2
    if total and not response:
        response = total - prompt
    for name, limit in zip(names, (total, prompt, response), strict=True):
        config.set(f"model.{name}", limit)


def _convert_algorithm(config: Conversion) -> None:
    name, group_size, kl_estimator = config.choose("algorithm.algorithm_type", _ALGORITHMS) or (None, 2, "none")
    config.set("explorer.group_size", config.take("algorithm.repeat_times", group_size))
    losses = {"ppo": name, name: name} | ({"gspo": "gspo", "cispo": "cispo"} if name == "grpo" else {})
    if config.has("algorithm.policy_loss_fn"):
        name = config.choose("algorithm.policy_loss_fn", losses)
    config.choose("algorithm.advantage_fn", dict.fromkeys(["grpo", "step_wise_grpo", name]))
    options = {
        "aggregate": _aggregate(config, name),
        "entropy_coef": config.take("algorithm.entropy_loss_fn_args.entropy_coef") or None,
    }
    if name == "cispo":
        options["importance_cap"] = 1 + config.take(f"{LOSS_ARGUMENTS}.clip_range_high", 0.28)
    elif name == "opmd":
        options["tau"] = config.take(f"{LOSS_ARGUMENTS}.tau")
        options["baseline"] = config.take("algorithm.advantage_fn_args.opmd_baseline")
    else:
        clip = config.take(f"{LOSS_ARGUMENTS}.clip_range")
        for side in ("low", "high"):
            options[f"clip_{side}"] = config.take(f"{LOSS_ARGUMENTS}.clip_range_{side}", clip)
    if name == "ppo":
        options |= {option: config.take(f"algorithm.advantage_fn_args.{option}", 1.0) for option in ("gamma", "lam")}
    kl_coef = config.take("algorithm.kl_loss_fn_args.kl_coef", 0.001)
    kl_estimator = config.choose("algorithm.kl_loss_fn", KL_ESTIMATORS | {"none": None}, kl_estimator)
    if kl_coef and kl_estimator:
        options |= {"kl_coef": kl_coef, "kl_estimator": kl_estimator}
    config.set_algorithm(name, options)


def _aggregate(config: Conversion, algorithm: str | None) -> str | None:
    """Trinity-RFT overwrites the loss's `loss_agg_mode` with the algorithm's, unless the loss's arguments omit it."""
    if config.has(LOSS_ARGUMENTS) and not config.has(f"{LOSS_ARGUMENTS}.loss_agg_mode"):
        return "episode_mean" if algorithm == "gspo" else "token_mean"
    aggregate: str | None = config.choose("algorithm.loss_agg_mode", AGGREGATES, "token-mean")
    if (written := config.take(f"{LOSS_ARGUMENTS}.loss_agg_mode")) and AGGREGATES.get(written) != aggregate:
        config.drop(f"{LOSS_ARGUMENTS}.loss_agg_mode", written, "Trinity-RFT 0.6 uses algorithm.loss_agg_mode instead.")
    return aggregate


def _convert_tasks(config: Conversion) -> None:
    """The first task set supplies the run's columns, workflow and reward. The others keep only what differs."""
    training = [f"{INPUT}.taskset"] if config.has(f"{INPUT}.taskset") else config.take_items(f"{INPUT}.tasksets")
    held_out = config.take_items(f"{INPUT}.eval_tasksets")
    workflow, reward = (config.take(f"{INPUT}.default_{kind}_type") for kind in ("workflow", "reward_fn"))
    eval_workflow = config.take(f"{INPUT}.default_eval_workflow_type", workflow)
    _convert_sampling(config, training, held_out)
    datasets = [_dataset(config, prefix, workflow, reward) for prefix in training]
    datasets += [_dataset(config, prefix, eval_workflow, reward) for prefix in held_out]
    shared = dict(datasets[0]) if training else {}
    for key in ("tasks.prompt_key", "tasks.answer_key", "explorer.workflow", "explorer.reward"):
        name = key.partition(".")[2]
        config.set(key, shared.get(name))
        for dataset in datasets:
            if dataset[name] in (None, shared.get(name)):
                del dataset[name]
    config.set_datasets(datasets[: len(training)], datasets[len(training) :])
    if shared.get("reward") == "math":
        config.to_check.append(
            "explorer.reward is `math`, which gives 1 for a right final answer and otherwise 0. It has no score for "
            "the format, and the system prompts that are built into Trinity-RFT's math workflows are not added."
        )


def _convert_sampling(config: Conversion, training: list[str], held_out: list[str]) -> None:
    """Rollbook has one way of sampling for training and one for evaluation, so the first task sets decide."""
    for name, default in (("temperature", 1.0), ("top_p", 1.0), ("top_k", -1)):
        default = config.take(f"model.{name}", default)
        for section, prefixes in (("explorer", training), ("evaluation", held_out)):
            values = {prefix: config.take(f"{prefix}.rollout_args.{name}", default) for prefix in prefixes}
            config.set(f"{section}.{name}", _first_of(config, values, name, minimum=0))
    samples = {prefix: config.take(f"{prefix}.repeat_times", 1) for prefix in held_out}
    config.set("evaluation.samples", _first_of(config, samples, "repeat_times", minimum=1))
    for prefix in training:
        selector = "task_selector" if config.has(f"{prefix}.task_selector") else "data_selector"
        orders = {"sequential": False, "shuffle": True, "random": True}
        config.set("tasks.shuffle", config.choose(f"{prefix}.{selector}.selector_type", orders))


def _first_of(config: Conversion, values: dict[str, float], name: str, minimum: int) -> float | None:
    first = next(iter(values.values()), None)
    for prefix, value in values.items():
        if value != first:
            config.drop(f"{prefix}: {name}", value, f"All of these task sets use the first one's value, {first}.")
    return None if first is None else max(first, minimum)


def _dataset(config: Conversion, prefix: str, workflow: str | None, reward: str | None) -> dict[str, Any]:
    path: Any = local_path(config.take(f"{prefix}.path", TODO))
    subset, split = config.take(f"{prefix}.subset_name"), config.take(f"{prefix}.split", "train")
    if path != TODO and not os.path.splitext(path)[1].startswith((".json", ".parquet", ".csv")):
        path = {"name": "huggingface", "path": path, "split": split} | ({"subset": subset} if subset else {})
    workflow = config.take(f"{prefix}.default_workflow_type", workflow)
    reward = config.take(f"{prefix}.default_reward_fn_type", reward)
    system_prompt = config.take(f"{prefix}.format.system_prompt")
    is_one_turn = bool(_ONE_TURN_WORKFLOW.fullmatch(workflow or "simple_workflow"))
    if not is_one_turn:
        config.drop(f"the workflow of {prefix}", workflow, "Write it as a workflow, or run your agent with `agent`.")
    if reward not in _MATH_REWARDS:
        config.drop(f"the reward of {prefix}", reward, "Call it from a function `reward(response, task)`.")
    one_turn = {"name": "single_turn", "system_prompt": system_prompt} if system_prompt else "single_turn"
    return {
        "name": config.take(f"{prefix}.name"),
        "path": path,
        "prompt_key": config.take(f"{prefix}.format.prompt_key"),
        "answer_key": config.take(f"{prefix}.format.response_key"),
        "workflow": one_turn if is_one_turn else TODO,
        "reward": "math" if is_one_turn and reward in _MATH_REWARDS else TODO,
    }


def _convert_operators(config: Conversion) -> None:
    for prefix in config.take_items("data_processor.experience_pipeline.operators"):
        name, threshold = config.choose(f"{prefix}.name", _OPERATORS) or (None, None)
        if threshold:
            config.add_operator({"name": name, threshold: config.take(f"{prefix}.args.threshold", 0.0)})
        elif name:
            config.add_operator(name)
    for prefix in (f"{INPUT}.taskset", f"{INPUT}.tasksets.0"):
        if config.take(f"{prefix}.reward_fn_args.enable_overlong_penalty"):
            names = {"max_tokens": "max_response_length", "buffer_tokens": "cache_length", "penalty": "penalty_factor"}
            options = {ours: config.take(f"{prefix}.reward_fn_args.{theirs}") for ours, theirs in names.items()}
            config.add_operator({"name": "overlong_penalty", **options})
