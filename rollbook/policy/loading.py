"""Put the configured policy on its device, in the same state in every process."""

import os
from typing import Any

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.errors import ConfigError


def load_policy(config: Config, device_name: str) -> Any:
    device = choose_device(device_name)
    if config.purpose == "rollouts" and not config.sync.lockstep and "OMP_NUM_THREADS" not in os.environ:
        # Both sides compute at once. More threads than cores slow each of them many times over.
        torch.set_num_threads(max(1, _ALL_THREADS // 2))
    torch.manual_seed(config.seed)  # a policy that starts from random weights starts from the same ones on both sides
    return plugins.build("policy", config.model.policy).load(config.model, device)


def load_teacher(config: Config, path: str, student: Any) -> Any:
    model = config.model.model_copy(update={"path": path, "lora": None, "max_model_len": None})
    teacher = load_policy(config.model_copy(update={"model": model}), config.trainer.device)
    if teacher.vocabulary.tokenizer.get_vocab() != student.vocabulary.tokenizer.get_vocab():
        raise ConfigError(f"The teacher {path} has another tokenizer than model.path, so it cannot score its tokens.")
    if teacher.max_model_len < student.max_model_len:
        raise ConfigError(f"The teacher's context is {teacher.max_model_len} tokens. Set model.max_model_len to that.")
    teacher.module.requires_grad_(False)
    return teacher


def choose_device(name: str) -> torch.device:
    device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"The device {name} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices.")
    return device


_ALL_THREADS = torch.get_num_threads()
