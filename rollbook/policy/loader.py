"""Put the configured policy on its device, in the same state in every process."""

import os
from typing import Any

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.config.schema import ModelConfig
from rollbook.errors import ConfigError


def load_policy(config: Config, device: torch.device) -> Any:
    if "OMP_NUM_THREADS" not in os.environ:  # more threads than cores slow each process many times over
        torch.set_num_threads(max(1, _ALL_THREADS // _working_at_once(config)))
    torch.manual_seed(config.seed)  # a policy that starts from random weights starts from the same ones on both sides
    return plugins.build("policy", config.model.policy).load(config.model, device)


def load_teacher(config: Config, path: str, student: Any) -> Any:
    model = config.model.model_copy(update={"path": path, "lora": None, "max_model_len": None})
    teacher = load_policy(config.model_copy(update={"model": model}), student.module.device)
    if teacher.vocabulary.tokenizer.get_vocab() != student.vocabulary.tokenizer.get_vocab():
        raise ConfigError(f"The teacher {path} has another tokenizer than model.path, so it cannot score its tokens.")
    if teacher.max_model_len < student.max_model_len:
        raise ConfigError(f"The teacher's context is {teacher.max_model_len} tokens. Set model.max_model_len to that.")
    teacher.module.requires_grad_(False)
    return teacher


def choose_device(name: str, offset: int = 0) -> torch.device:
    """`offset` is a trainer's rank on its machine: its ranks take one GPU each, from the one that is named."""
    count = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if (index := int(name.partition(":")[2] or 0) + offset) >= count:
        raise ConfigError(f"The device cuda:{index} was asked for, but torch sees {count} CUDA devices.")
    return torch.device("cuda", index)


def dtype_for(model: ModelConfig, device: torch.device) -> torch.dtype:
    """Of the arithmetic."""
    if model.dtype != "auto":
        return torch.bfloat16 if model.dtype == "bfloat16" else torch.float32
    is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_fast else torch.float32


def _working_at_once(config: Config) -> int:
    explorers, ranks = config.launcher.explorers if config.purpose == "rollouts" else 0, config.launcher.ranks
    return max(explorers, ranks) if config.sync.lockstep else explorers + ranks


_ALL_THREADS = torch.get_num_threads()
