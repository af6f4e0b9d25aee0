"""How much of its GPU the trainer may use, given what the explorer needs of the same one."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.experience import Group
from rollbook.policy import devices, footprint
from rollbook.policy.loading import dtype_for
from rollbook.sync import methods, turns
from rollbook.trainer.algorithms.opd import OPD
from rollbook.trainer.memory import TRANSIENT_BYTES, Budget, Footprint, plan_memory

PROCESS_BYTES = 1_000_000_000  # A process's CUDA context, library workspaces and graphs.
ENGINE_WORKING_BYTES = 4_000_000_000  # For the torch engine's logits and prefill, beside its KV cache.


def checked_budget(config: Config, device: torch.device, ranks: int) -> Budget | None:
    """Return the budget of a language model on one GPU, or refuse the job. No weights are loaded for this."""
    if device.type != "cuda" or ranks > 1 or plugins.split("policy", config.model.policy)[0] != "language":
        return None
    return budget_within(config, dtype_for(config.model, device), devices.total_bytes(device))


def budget_within(config: Config, dtype: torch.dtype, total: int) -> Budget:
    """This goes by the GPU's size and not by what is free, since the explorer may be anywhere in its own start."""
    from rollbook.policy.pretrained import load_skeleton

    model, algorithm = load_skeleton(config.model), plugins.build("algorithm", config.trainer.algorithm)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    reference_size = trained if algorithm.needs_reference else 0  # It shares the frozen weights.
    if isinstance(algorithm, OPD):
        reference_size = _size(load_skeleton(config.model.model_copy(update={"path": algorithm.teacher, "lora": None})))
    others = PROCESS_BYTES
    if config.purpose == "rollouts" and turns.share_a_gpu(config):
        explorer = PROCESS_BYTES + (_size(model) * dtype.itemsize if methods.runs_torch_engine(config) else 0)
        working = 0 if turns.are_taken(config) else int(footprint.CONCURRENT_ENGINE_SHARE * total)
        others += config.launcher.explorers * (explorer + working)
    staging = trained * dtype.itemsize if methods.needs_staging_copy(config) else 0
    longest = min(config.model.max_response_tokens, config.model.max_model_len or 2**31)
    needs = Footprint.of(model, dtype, reference_size)
    # The engine's cache leaves a quarter of the free memory. The trainer has no gradients yet while it starts.
    starting_bytes = needs.weight_bytes - 4 * trained + 2 * TRANSIENT_BYTES
    budget = Budget(
        total=total,
        available=total - others - staging,
        longest_response=longest,
        longest_sequence=config.model.max_model_len or longest + (config.model.max_prompt_tokens or 0),
        host=psutil.virtual_memory().total,
        starts_beside_explorer=starting_bytes < (total - others) / 5,
        reference_size=reference_size,
    )
    plan_memory(needs, budget, config.trainer)
    return budget


def engine_bytes(config: Config, policy: Any, groups: Sequence[Group]) -> float:
    """Return ample memory for the explorers to generate another batch like this one, even if they must restart first.

    While that much is free, the trainer keeps its activations' memory, which is slow to allocate again.
    """
    if not methods.runs_torch_engine(config) or not hasattr(policy, "vocabulary"):
        return float("inf")
    tokens = sum(len(record.tokens) for group in groups for record in group.experiences)
    cache = tokens * footprint.kv_bytes_per_token(policy.module.config.get_text_config(), policy.dtype.itemsize)
    weights = _size(policy.module) * policy.dtype.itemsize
    return float(3 * cache + config.launcher.explorers * (weights + ENGINE_WORKING_BYTES))


def _size(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
