"""Convert the Hydra settings of verl's `main_ppo`. The defaults are those of verl 0.9.1."""

import re
from pathlib import PurePath
from typing import Any

from rollbook.config.convert.conversion import AGGREGATES, KL_ESTIMATORS, TODO, Conversion, local_path, positive

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))

DEFAULTS: dict[str, object] = {
    "algorithm.adv_estimator": "gae",
    "algorithm.gamma": 1.0,
    "algorithm.lam": 1.0,
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.use_kl_in_reward": False,
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    "data.train_batch_size": 1024,
    "data.shuffle": True,
    "data.image_key": "images",
    "data.video_key": "videos",
    "data.reward_fn_key": "data_source",
    "data.train_max_samples": -1,
    "data.val_max_samples": -1,
    "trainer.total_epochs": 30,
    "trainer.critic_warmup": 0,
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ACTOR}.policy_loss.loss_mode": "vanilla",
    f"{ACTOR}.loss_agg_mode": "token-mean",
    f"{ACTOR}.clip_ratio_low": 0.2,
    f"{ACTOR}.clip_ratio_high": 0.2,
    f"{ACTOR}.clip_ratio": 0.2,
    f"{ACTOR}.clip_ratio_c": 3.0,
    f"{ACTOR}.kl_loss_coef": 0.001,
    f"{ACTOR}.kl_loss_type": "low_var_kl",
    f"{ACTOR}.optim.lr": 1e-6,
    f"{ACTOR}.optim.weight_decay": 0.01,
    f"{ACTOR}.optim.betas": [0.9, 0.999],
    f"{ACTOR}.optim.lr_scheduler_type": "constant",
    f"{ACTOR}.shuffle": False,
    f"{MODEL}.lora_alpha": 16,
    f"{ROLLOUT}.n": 1,
    f"{ROLLOUT}.do_sample": True,
    f"{ROLLOUT}.val_kwargs.temperature": 0,
    f"{ROLLOUT}.val_kwargs.top_p": 1.0,
}
NO_EFFECT_ON_RESULTS = re.compile(
    r"^(hydra|ray_\w+|global_profiler|transfer_queue|actor_rollout_ref\.ref)\b|_target_|profiler|fsdp|megatron"
    r"|micro_batch|max_token_len|dynamic_bsz|parallel_size|offload|remove_padding|checkpoint|torch_compile|fused_kernel"
    r"|liger|use_shm|hybrid_engine|nccl_timeout|num_workers|_with_chunking|\.strategy$|model_engine"
    r"|rollout\.(name|mode|dtype|gpu_memory|enforce_eager|free_cache|max_num_|enable_|load_format|layered|engine_kw)"
    r"|rollout\.(calculate_log_probs|disable_log|trace|cudagraph|update_weights)"
    r"|^data\.(return_|filter_overlong|val_batch_size|trust_remote_code)"
    r"|^trainer\.(n_gpus|nnodes|project|experiment|default_|resume|log_|val_before|device|balance|\w+_dir|use_legacy)"
)

_BUILT_IN_CONFIG = re.compile(r"_self_|ppo(_megatron)?_trainer(\.ya?ml)?")

_REWARD_ADAPTER = '''"""Call a verl reward function with Rollbook's response and task."""

import os
import runpy

from rollbook import Task

compute_score = runpy.run_path(os.path.expanduser({path!r}))[{name!r}]


def reward(response: str, task: Task) -> float:
    score = compute_score(
        data_source=task.row.get("data_source"),
        solution_str=response,
        ground_truth=task.answer,
        extra_info=task.row.get("extra_info", {{}}),
        **{keywords!r},
    )
    return score["score"] if isinstance(score, dict) else score
'''


def is_for_rl(config: Conversion) -> bool:
    return config.has("actor_rollout_ref") or config.has("algorithm")


def convert(config: Conversion) -> None:
    if others := [name for name in config.take("defaults", []) if not _BUILT_IN_CONFIG.fullmatch(str(name))]:
        config.drop("the Hydra configs that this one builds on", others, "They were not read. Convert them too.")
    config.copy_keys_with_same_meaning()
    config.set_datasets(_datasets(config.take("data.train_files")), _datasets(config.take("data.val_files")))
    _convert_sampling(config)
    _convert_algorithm(config)
    _convert_reward(config)
    updates = config.get("trainer.groups_per_step") / config.take(f"{ACTOR}.ppo_mini_batch_size")
    config.set("trainer.mini_batches", max(1, round(updates)))
    config.set_schedule_from_optimizer(f"{ACTOR}.optim")
    config.set("trainer.save_every", positive(config.take("trainer.save_freq")))
    config.set("evaluation.every", positive(config.take("trainer.test_freq")))
    config.set_monitors(config.take("trainer.logger"))
    if rank := config.take(f"{MODEL}.lora_rank"):
        config.set("model.lora", {"rank": rank, "alpha": config.take(f"{MODEL}.lora_alpha")})
        config.set("model.lora.targets", config.take(f"{MODEL}.target_modules"))
    if (truncation := config.take("data.truncation", "error")) != "error":
        config.drop("data.truncation", truncation, "Rollbook skips a prompt that is too long, and never cuts it.")


def _datasets(files: str | list[str] | None) -> list[dict[str, Any]]:
    paths = [files] if isinstance(files, str) else files or []
    return [{"name": "_".join(PurePath(path).with_suffix("").parts[-2:]), "path": local_path(path)} for path in paths]


def _convert_sampling(config: Conversion) -> None:
    config.set("explorer.top_k", positive(config.take(f"{ROLLOUT}.top_k")))
    config.set("evaluation.top_k", positive(config.take(f"{ROLLOUT}.val_kwargs.top_k")) or 0)
    config.take(f"{ROLLOUT}.val_kwargs.do_sample")  # verl's agent loop samples by `val_kwargs.temperature` alone.
    agent_loop = config.take(f"{ROLLOUT}.agent.default_agent_loop", "single_turn_agent")
    has_tools = any(config.has(f"{ROLLOUT}.multi_turn.{kind}_config_path") for kind in ("tool", "interaction"))
    if config.take(f"{ROLLOUT}.multi_turn.enable", has_tools) or agent_loop != "single_turn_agent":
        config.set("explorer.workflow", TODO)
        config.drop(f"{ROLLOUT}.multi_turn", True, "List your tools under the workflow `tool_agent`.")


def _convert_algorithm(config: Conversion) -> None:
    name = config.choose("algorithm.adv_estimator", {"grpo": "grpo", "rloo": "rloo", "gae": "ppo"})
    losses = {"vanilla": name} | ({"gspo": "gspo", "cispo": "cispo"} if name == "grpo" else {})
    name = config.choose(f"{ACTOR}.policy_loss.loss_mode", losses)
    options = {
        "aggregate": config.choose(f"{ACTOR}.loss_agg_mode", AGGREGATES),
        "entropy_coef": config.take(f"{ACTOR}.entropy_coeff") or None,
    }
    low, high = (config.take(f"{ACTOR}.clip_ratio_{side}") for side in ("low", "high"))
    options |= {"importance_cap": 1 + high} if name == "cispo" else {"clip_low": low, "clip_high": high}
    if name == "cispo" and low < 1:
        config.drop(f"{ACTOR}.clip_ratio_low", low, "Rollbook's CISPO has no lower bound.")
    if name == "ppo":
        options |= {"gamma": config.take("algorithm.gamma"), "lam": config.take("algorithm.lam")}
    elif name != "rloo":
        options["normalize_std"] = config.take("algorithm.norm_adv_by_std_in_grpo")
    kl_coef = config.take(f"{ACTOR}.kl_loss_coef")
    if config.take(f"{ACTOR}.use_kl_loss") and kl_coef:
        options |= {"kl_coef": kl_coef, "kl_estimator": config.choose(f"{ACTOR}.kl_loss_type", KL_ESTIMATORS)}
    config.take(f"{ACTOR}.kl_loss_type")
    config.take("algorithm.kl_ctrl")
    config.take("algorithm.kl_penalty")
    if config.take("algorithm.use_kl_in_reward"):
        config.drop("algorithm.use_kl_in_reward", True, "Rollbook adds KL to the loss: set trainer.algorithm.kl_coef.")
    if (config.take("algorithm.filter_groups") or {}).get("enable"):
        config.add_operator("drop_equal_rewards")
    config.set_algorithm(name, options)


def _convert_reward(config: Conversion) -> None:
    """verl 0.9 moved the reward's keys under `reward`, and still reads the old ones."""
    prefix = "reward.custom_reward_function"
    prefix = prefix if config.has(f"{prefix}.path") else "custom_reward_function"
    name = config.take(f"{prefix}.name", "compute_score")
    if config.has(f"{prefix}.path"):
        path, keywords = config.take(f"{prefix}.path", TODO), config.take(f"{prefix}.reward_kwargs", {})
        config.files["reward.py"] = _REWARD_ADAPTER.format(path=local_path(path), name=name, keywords=keywords)
        config.set("explorer.reward", "reward.py:reward")
    elif config.take("reward_model.enable") or config.take("reward.reward_model.enable"):
        path = config.take("reward_model.model.path") or config.take("reward.reward_model.model_path", TODO)
        config.set("explorer.reward", {"name": "reward_model", "path": local_path(path)})
    else:
        config.set("explorer.reward", "math")
        config.to_check.append(
            "verl picks a scorer by each row's data_source. explorer.reward is `math`, which gives 1 if the final "
            "answer equals the row's ground_truth and otherwise 0. Replace it for other kinds of task."
        )
    for section in ("reward", "reward_model"):
        overlong = config.take(f"{section}.reward_kwargs.overlong_buffer_cfg") or {}
        max_tokens = config.take(f"{section}.reward_kwargs.max_resp_len", config.get("model.max_response_tokens"))
        if overlong.get("enable"):
            options = {"buffer_tokens": overlong.get("len"), "penalty": overlong.get("penalty_factor")}
            config.add_operator({"name": "overlong_penalty", "max_tokens": max_tokens, **options})
    for key in ("reward_model.reward_manager", "reward.reward_manager.name"):
        config.choose(key, {"naive": None, "dapo": None, "prime": None})  # These only call the reward function.
