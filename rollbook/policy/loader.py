"""Load the configured policy onto its device. This module imports no transformers, which a game does not need."""

import os
from typing import TYPE_CHECKING, cast

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.config.schema import ModelConfig
from rollbook.errors import ConfigError

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy
    from rollbook.policy.game import GamePolicy

_ALL_THREADS = torch.get_num_threads()


def load_policy(config: Config, device: torch.device, sharded: bool = False) -> "LanguagePolicy | GamePolicy":
    """Load the policy. `sharded` is for a language model that all the trainer's ranks load together, for FSDP."""
    torch.manual_seed(config.seed)  # Randomly initialised weights must be the same in the explorer and the trainer.
    options = plugins.build("policy", config.model.policy)
    explorers, ranks = config.launcher.explorers if config.purpose == "rollouts" else 0, config.launcher.ranks
    _share_cores(explorers + ranks)  # All workers load at once, even those that will take turns.
    policy = options.load(config.model, device, sharded=True) if sharded else options.load(config.model, device)
    _share_cores(max(explorers, ranks) if config.sync.lockstep else explorers + ranks)
    return policy


def load_teacher(config: Config, path: str, student: "LanguagePolicy", sharded: bool = False) -> "LanguagePolicy":
    """Load the frozen teacher for distillation, and check that it can score the student's tokens."""
    model = config.model.model_copy(update={"path": path, "lora": None, "max_model_len": None})
    teacher_config = config.model_copy(update={"model": model})
    teacher = cast("LanguagePolicy", load_policy(teacher_config, student.module.device, sharded))
    if teacher.tokenizer.hf_tokenizer.get_vocab() != student.tokenizer.hf_tokenizer.get_vocab():
        raise ConfigError(f"The teacher {path} must have the same tokenizer as model.path, to score its tokens.")
    if teacher.max_model_len < student.max_model_len:
        raise ConfigError(f"The teacher's context is {teacher.max_model_len} tokens. Set model.max_model_len to that.")
    teacher.module.requires_grad_(False)
    return teacher


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Return the device that a setting names. A trainer's ranks take consecutive GPUs from that one on."""
    count = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + local_rank
    if index >= count:
        raise ConfigError(f"The device cuda:{index} was asked for, but torch sees {count} CUDA devices.")
    return torch.device("cuda", index)


def compute_dtype(model: ModelConfig, device: torch.device) -> torch.dtype:
    """Return the compute precision. `auto` means bfloat16 on a GPU that supports it natively, and otherwise float32."""
    if model.dtype != "auto":
        return torch.bfloat16 if model.dtype == "bfloat16" else torch.float32
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _share_cores(processes: int) -> None:
    """Divide the cores among the processes that work at once. More threads than cores slow each many times over."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _ALL_THREADS // processes))
