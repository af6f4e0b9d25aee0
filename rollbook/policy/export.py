"""Write trained weights as a model folder, from a process that does not hold the whole policy."""

from pathlib import Path

import torch

from rollbook.config import Config
from rollbook.policy.base import is_language_model
from rollbook.policy.loader import load_policy
from rollbook.policy.state_dict import Tensors, copy_into


def write_model(config: Config, dtype: torch.dtype, weights: Tensors | None, folder: Path) -> None:
    """Load the base model on the CPU, copy in the trainable `weights` if there are any, and save it in `dtype`."""
    model = config.model.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    policy = load_policy(config.model_copy(update={"model": model}), torch.device("cpu"))
    if weights is not None:
        copy_into(policy.module, weights)
    if is_language_model(policy):
        policy.cast_weights()
    policy.save(folder)
