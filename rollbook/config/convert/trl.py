"""Convert the fields of TRL's `GRPOConfig` and the options of `trl grpo`. The defaults are those of TRL 1.21."""

import math
import os
import re
from typing import Any

from rollbook.config.convert.conversion import TODO, Conversion, local_path, positive

DEFAULTS: dict[str, object] = {
    "seed": 42,
    "num_generations": 8,
    "max_completion_length": 512,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "num_iterations": 1,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "linear",
    "shuffle_dataset": True,
    "loss_type": "dapo",
    "epsilon": 0.2,
    "scale_rewards": "group",
    "importance_sampling_level": "token",
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "model_revision": "main",
    "lora_r": 16,
    "lora_alpha": 32,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "repetition_penalty": 1.0,
}
NO_EFFECT_ON_RESULTS = re.compile(
    r"^(output_dir|overwrite_output_dir|run_name|attn_implementation|(torch_)?dtype|bf16|fp16|tf32|do_train|deepspeed)$"
    r"|^(use_vllm|vllm_(?!importance|structured)|hub_|push_to_hub|log_|logging_|wandb_|save_|fsdp|ddp_|dataloader_)"
    r"|checkpointing|liger|torch_compile|per_device_eval|remove_unused_columns|num_completions_to_print|task_type"
    r"|resume_from_checkpoint|eval_on_start|accelerate_config|num_processes|num_machines"
)

_AGGREGATES = {
    "dapo": "token_mean",
    "bnpo": "token_mean",
    "cispo": "token_mean",
    "grpo": "episode_mean",
    "dr_grpo": "episode_sum",  # TRL also divides by a constant, which only rescales the gradient.
}
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def is_for_rl(config: Conversion) -> bool:
    """The configs of TRL's other trainers share most of their keys with GRPO's."""
    is_offline = any(map(config.has, ("max_length", "max_seq_length", "packing", "dataset_text_field")))
    return not is_offline or any(map(config.has, ("reward_funcs", "num_generations")))


def convert(config: Conversion) -> None:
    config.copy_keys_with_same_meaning()
    config.set("explorer.top_k", positive(config.take("top_k")))
    _convert_steps(config, updates_per_step=_convert_batch(config))
    _convert_algorithm(config)
    _convert_rewards(config)
    config.set_monitors(config.take("report_to"))
    if system_prompt := config.take("system_prompt"):
        config.set("explorer.workflow", {"name": "single_turn", "system_prompt": system_prompt})
    for key in ("tools", "environment_factory", "rollout_func"):
        if config.has(key):
            config.set("explorer.workflow", TODO)
    if config.take("mask_truncated_completions"):
        config.add_operator("mask_response_truncated")
    if config.take("use_peft"):
        config.set("model.lora", {"rank": config.take("lora_r"), "alpha": config.take("lora_alpha")})
        config.set("model.lora.targets", config.take("lora_target_modules"))
        if not config.get("model.lora.targets"):
            config.to_check.append("LoRA adapts every linear layer. PEFT's default is usually q_proj and v_proj.")


def _convert_batch(config: Conversion) -> int:
    """Set the batch and its mini-batches. Return how many of TRL's steps, which are updates, make one of Rollbook's."""
    if not config.has("num_processes"):
        config.to_check.append(
            "TRL's batch grows with the number of GPUs, which the config does not give. trainer.groups_per_step is "
            "for one GPU, so multiply it by the number that you used."
        )
    micro_batch = config.take("per_device_train_batch_size") * config.take("num_processes", 1)
    accumulation = config.take("gradient_accumulation_steps")
    generated = config.take("generation_batch_size") or micro_batch * config.take("steps_per_generation", accumulation)
    per_update = micro_batch * accumulation
    config.set("trainer.groups_per_step", max(1, max(generated, per_update) // config.get("explorer.group_size")))
    config.set("trainer.mini_batches", max(1, generated // per_update))
    return int(config.get("trainer.mini_batches") * config.get("trainer.epochs"))


def _convert_steps(config: Conversion, updates_per_step: int) -> None:
    def steps(updates: float | None) -> int | None:
        return math.ceil(updates / updates_per_step) if updates and updates >= 1 else None

    config.set("trainer.steps", steps(config.take("max_steps")))
    epochs = config.take("num_train_epochs")
    if not config.get("trainer.steps"):
        config.set("tasks.epochs", math.ceil(epochs))
        if epochs % 1:
            config.drop("num_train_epochs", epochs, "tasks.epochs is a whole number. Set trainer.steps to end sooner.")
    warmup = config.take("warmup_steps", 0)  # Below 1, it is a share of the run.
    config.set_schedule("lr_scheduler_type", steps(warmup) or 0, config.take("warmup_ratio", warmup % 1))
    config.set("trainer.save_every", steps(config.take("save_steps")))
    config.set("evaluation.every", steps(config.take("eval_steps")))
    is_evaluated = config.take("eval_strategy", "no") not in ("no", False) or config.take("do_eval")
    _convert_datasets(config, bool(is_evaluated))


def _convert_datasets(config: Conversion, is_evaluated: bool) -> None:
    name, subset = config.take("dataset_name"), config.take("dataset_config")
    datasets: list[list[dict[str, Any]]] = []
    for key, is_used in (("dataset_train_split", True), ("dataset_test_split", is_evaluated)):
        source = {"name": "huggingface", "path": name and local_path(name), "split": config.take(key)}
        datasets.append([{"path": source | ({"subset": subset} if subset else {})}] if name and is_used else [])
    config.set_datasets(*datasets)


def _convert_algorithm(config: Conversion) -> None:
    loss = config.choose("loss_type", {name: name for name in _AGGREGATES})
    name = config.choose("importance_sampling_level", {"token": "grpo", "sequence": "gspo"})
    low = config.take("epsilon")
    high = config.take("epsilon_high", low)
    options = {"importance_cap": max(1, high)} if loss == "cispo" else {"clip_low": low, "clip_high": high}
    options |= {
        "aggregate": _AGGREGATES.get(loss),
        "normalize_std": config.choose("scale_rewards", {"group": True, True: True, "none": False, False: False}),
        "kl_coef": config.take("beta") or None,
        "entropy_coef": config.take("entropy_coef") or None,
    }
    config.set_algorithm("cispo" if loss == "cispo" else loss and name, options)


def _convert_rewards(config: Conversion) -> None:
    names = config.take("reward_funcs", [])
    names = [names] if isinstance(names, str) else names
    if model := config.take("reward_model_name_or_path"):
        names = [f"model:{model}", *names]
    weights = config.take("reward_weights", [1.0] * len(names))
    rewards = []
    for name, weight in zip(names, weights if isinstance(weights, list) else [weights], strict=True):
        if reward := _reward(config, name):
            rewards.append(reward | {"weight": weight})
    config.set("explorer.reward", rewards or TODO)


def _reward(config: Conversion, name: str) -> dict[str, object] | None:
    module, _, function = name.rpartition(".")
    file = f"{module.replace('.', '/')}.py"
    if name.startswith("model:"):
        return {"name": "reward_model", "path": local_path(name.removeprefix("model:"))}
    if name in _TRL_REWARDS:
        return {"name": f"trl.rewards:{name}"}
    if module:
        return {"name": f"{os.path.abspath(file) if os.path.isfile(file) else module}:{function}"}
    if name == "accuracy":  # Open R1's name
        config.to_check.append("The reward `accuracy` became `math`: 1 for a right final answer, and otherwise 0.")
        return {"name": "math"}
    config.drop("reward_funcs", name, "Add it to explorer.reward as file.py:function. It needs no changes.")
    return None
