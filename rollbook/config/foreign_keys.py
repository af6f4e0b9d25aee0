"""The keys of Trinity-RFT, verl and TRL, and other likely guesses, each with the Rollbook key that it stands for."""

from collections.abc import Mapping

# The values of these keys mean the same in Rollbook, so `rollbook init --from` copies them.
SAME_MEANING: dict[str, dict[str, str]] = {
    "Trinity-RFT": {
        "model.model_path": "model.path",
        "model.trust_remote_code": "model.trust_remote_code",
        "model.chat_template_path": "model.chat_template",
        "model.custom_chat_template": "model.chat_template",
        "model.enable_thinking": "model.chat_template_kwargs.enable_thinking",
        "explorer.rollout_model.enable_thinking": "model.chat_template_kwargs.enable_thinking",
        "explorer.rollout_model.seed": "seed",
        "explorer.max_timeout": "explorer.timeout",
        "explorer.max_retry_times": "explorer.retries",
        "explorer.eval_interval": "evaluation.every",
        "algorithm.optimizer.lr": "trainer.learning_rate",
        "algorithm.optimizer.weight_decay": "trainer.weight_decay",
        "algorithm.optimizer.clip_grad": "trainer.max_grad_norm",
        "trainer.grad_clip": "trainer.max_grad_norm",
        "synchronizer.sync_interval": "sync.interval",
    },
    "verl": {
        "actor_rollout_ref.model.path": "model.path",
        "actor_rollout_ref.model.trust_remote_code": "model.trust_remote_code",
        "actor_rollout_ref.model.custom_chat_template": "model.chat_template",
        "data.apply_chat_template_kwargs": "model.chat_template_kwargs",
        "data.max_prompt_length": "model.max_prompt_tokens",
        "data.max_response_length": "model.max_response_tokens",
        "actor_rollout_ref.rollout.max_model_len": "model.max_model_len",
        "data.prompt_key": "tasks.prompt_key",
        "data.shuffle": "tasks.shuffle",
        "data.seed": "seed",
        "data.train_batch_size": "trainer.groups_per_step",
        "actor_rollout_ref.rollout.n": "explorer.group_size",
        "actor_rollout_ref.rollout.temperature": "explorer.temperature",
        "actor_rollout_ref.rollout.top_p": "explorer.top_p",
        "actor_rollout_ref.rollout.val_kwargs.n": "evaluation.samples",
        "actor_rollout_ref.rollout.val_kwargs.temperature": "evaluation.temperature",
        "actor_rollout_ref.rollout.val_kwargs.top_p": "evaluation.top_p",
        "actor_rollout_ref.actor.optim.lr": "trainer.learning_rate",
        "actor_rollout_ref.actor.optim.weight_decay": "trainer.weight_decay",
        "actor_rollout_ref.actor.optim.clip_grad": "trainer.max_grad_norm",
        "actor_rollout_ref.actor.grad_clip": "trainer.max_grad_norm",
        "actor_rollout_ref.actor.ppo_epochs": "trainer.epochs",
        "trainer.total_epochs": "tasks.epochs",
        "trainer.total_training_steps": "trainer.steps",
        "trainer.max_actor_ckpt_to_keep": "trainer.keep_checkpoints",
    },
    "TRL": {
        "model_name_or_path": "model.path",
        "trust_remote_code": "model.trust_remote_code",
        "chat_template": "model.chat_template",
        "chat_template_kwargs": "model.chat_template_kwargs",
        "max_prompt_length": "model.max_prompt_tokens",
        "max_completion_length": "model.max_response_tokens",
        "dataset_prompt_column": "tasks.prompt_key",
        "shuffle_dataset": "tasks.shuffle",
        "seed": "seed",
        "num_generations": "explorer.group_size",
        "num_generations_eval": "evaluation.samples",
        "temperature": "explorer.temperature",
        "top_p": "explorer.top_p",
        "learning_rate": "trainer.learning_rate",
        "weight_decay": "trainer.weight_decay",
        "max_grad_norm": "trainer.max_grad_norm",
        "num_iterations": "trainer.epochs",
        "router_aux_loss_coef": "trainer.router_loss_coef",
        "save_total_limit": "trainer.keep_checkpoints",
    },
}

# By Rollbook key, the last parts of other keys that people write for it. Their values may need converting.
_OTHER_NAMES = {
    "run_dir": "output_dir checkpoint_root_dir default_local_dir",
    "model.path": "model_name model_id base_model pretrained_model_name_or_path",
    "model.max_response_tokens": "max_tokens max_new_tokens response_length",
    "model.max_model_len": "max_length max_seq_length max_seq_len context_length",
    "model.dtype": "torch_dtype bf16",
    "model.lora": "use_peft peft_config lora_configs",
    "model.lora.rank": "lora_r lora_rank r",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "target_modules lora_target_modules",
    "tasks.path": "train_files train_dataset dataset dataset_name taskset",
    "tasks.eval_path": "val_files eval_dataset eval_tasksets",
    "tasks.epochs": "num_train_epochs num_epochs",
    "explorer.group_size": "repeat_times num_samples n_samples_per_prompt",
    "explorer.reward": "rewards reward_funcs reward_fn custom_reward_function default_reward_fn_type",
    "explorer.workflow": "default_workflow_type default_agent_loop rollout_func",
    "explorer.workflow.system_prompt": "system_prompt",
    "explorer.engine": "use_vllm engine_type",
    "explorer.engine.url": "vllm_server_base_url vllm_server_host",
    "explorer.engine.tensor_parallel_size": "tensor_parallel_size tensor_model_parallel_size vllm_tensor_parallel_size",
    "explorer.engine.gpu_memory_utilization": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "evaluation.every": "test_freq eval_steps",
    "operators": "mask_truncated_completions filter_groups",
    "monitors": "report_to logger monitor monitor_type",
    "trainer.steps": "max_steps total_steps num_steps",
    "trainer.groups_per_step": "batch_size per_device_train_batch_size generation_batch_size",
    "trainer.mini_batches": "ppo_mini_batch_size steps_per_generation",
    "trainer.micro_batch_tokens": "gradient_accumulation_steps micro_batch_size ppo_micro_batch_size_per_gpu "
    "ppo_max_token_len_per_gpu max_token_len_per_gpu",
    "trainer.gradient_checkpointing": "enable_gradient_checkpointing activation_checkpointing",
    "trainer.offload_optimizer": "optimizer_offload",
    "trainer.schedule": "lr_scheduler_type lr_scheduler lr_schedule warmup_style",
    "trainer.warmup_steps": "lr_warmup_steps lr_warmup_steps_ratio warmup_ratio",
    "trainer.save_every": "save_freq save_steps save_interval",
    "trainer.keep_checkpoints": "max_checkpoints_to_keep",
    "trainer.algorithm": "algorithm_type adv_estimator loss_type loss_mode",
    "trainer.algorithm.kl_coef": "kl_coef kl_loss_coef use_kl_loss kl_loss_fn_args beta",
    "trainer.algorithm.kl_estimator": "kl_estimator kl_loss_type kl_loss_fn",
    "trainer.algorithm.entropy_coef": "entropy_coef entropy_coeff",
    "trainer.algorithm.aggregate": "aggregate loss_agg_mode",
    "trainer.algorithm.clip_low": "clip_low clip_ratio clip_ratio_low clip_range clip_range_low epsilon",
    "trainer.algorithm.clip_high": "clip_high clip_ratio_high clip_range_high epsilon_high",
    "trainer.algorithm.importance_cap": "importance_cap rollout_is_threshold",
    "trainer.algorithm.normalize_std": "normalize_std norm_adv_by_std_in_grpo scale_rewards",
    "sync.method": "sync_method",
    "sync.max_staleness": "sync_offset max_off_policy_threshold",
    "launcher.ranks": "n_gpus_per_node nnodes gpu_per_node node_num",
    "launcher.explorers": "engine_num",
}
_BY_WHOLE_KEY = {theirs: ours for keys in SAME_MEANING.values() for theirs, ours in keys.items()}
_BY_LAST_PART = {theirs.rpartition(".")[2]: ours for theirs, ours in _BY_WHOLE_KEY.items() if ".val_" not in theirs}
_BY_LAST_PART |= {name: ours for ours, names in _OTHER_NAMES.items() for name in names.split()}
del _BY_LAST_PART["path"], _BY_LAST_PART["shuffle"]  # Other sections have these names too, with other meanings.
_FOR_EVALUATION = {
    "explorer.group_size": "evaluation.samples",
    "explorer.reward": "evaluation.reward",
    "model.max_response_tokens": "evaluation.max_response_tokens",
    "tasks.path": "tasks.eval_path",
}

_SECTIONS_OF = {  # Rollbook has none of these top-level keys.
    "verl": {"actor_rollout_ref", "reward_model", "custom_reward_function"},
    "Trinity-RFT": {"synchronizer", "checkpoint_root_dir", "cluster", "data_processor", "project"},
    "TRL": {"model_name_or_path", "num_generations", "output_dir", "per_device_train_batch_size", "reward_funcs"},
}


def our_key(key: str, value: object) -> str | None:
    """Return the Rollbook key for an unknown key, or for the first key under it that has one."""
    for dotted_key in (key, *flatten(value, key)):
        if ours := _BY_WHOLE_KEY.get(dotted_key):
            return ours
        for part in reversed(dotted_key.split(".")[key.count(".") :]):
            if (ours := _BY_LAST_PART.get(part)) and ours != key:
                return _FOR_EVALUATION.get(ours, ours) if key.startswith("evaluation.") else ours
    return None


def system_of(settings: Mapping[str, object]) -> str | None:
    """Return the system that a whole config was written for, or None if nothing marks it as another system's."""
    for system, sections in _SECTIONS_OF.items():
        if sections & settings.keys():
            return system
    keys = flatten(settings).keys()
    return next((system for system, same in SAME_MEANING.items() if keys & same.keys()), None)


def flatten(value: object, prefix: str = "") -> dict[str, object]:
    """Return the values in nested dictionaries by their dotted keys. A list counts as one value."""
    if not isinstance(value, Mapping):
        return {prefix: value}
    parts = (flatten(item, f"{prefix}.{name}".lstrip(".")) for name, item in value.items())
    return {key: item for part in parts for key, item in part.items()}
