"""Write the table of models in gpu.md from the trainer's own memory plan: `python -m docs.memory_table`."""

import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from torch._subclasses import FakeTensorMode

from benchmarks.shapes import SHAPES
from rollbook.config import Config
from rollbook.errors import ConfigError
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.devices import gigabytes
from rollbook.policy.pretrained import load_skeleton
from rollbook.trainer import memory

PAGE = Path(__file__).with_name("gpu.md")
GPU_GIGABYTES = (16, 24, 48, 80)
HOST_BYTES = 128e9
DTYPE = torch.bfloat16
TOKEN_LIMITS = {"max_model_len": 2048, "max_response_tokens": 1024}
HALF_BILLION = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
MODELS = {
    "Qwen2.5-0.5B": SHAPES["qwen2.5-1.5b"] | HALF_BILLION | {"head_dim": 64},
    "Qwen2.5-1.5B": SHAPES["qwen2.5-1.5b"],
    "Qwen3-4B": SHAPES["qwen3-4b"],
    "Qwen2.5-7B": SHAPES["qwen2.5-7b"],
    "Qwen3-14B": SHAPES["qwen3-14b"],
}


def measure(config: Config) -> memory.Footprint:
    """Measure the activations as the trainer does, but on tensors that have a shape and no memory."""
    model = load_skeleton(config.model).to(DTYPE)
    footprint = memory.Footprint.of(model, DTYPE, reference_size=0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        policy = LanguagePolicy(model, SimpleNamespace(processor=None), share_prefixes=False, dtype=DTYPE)
        return memory.with_activations(footprint, policy)


def describe_plan(config: Config, footprint: memory.Footprint, gpu_bytes: int) -> str:
    try:
        plan = memory.plan_memory(footprint, memory.budget_within(config, DTYPE, gpu_bytes), config.trainer)
    except ConfigError:
        return "does not fit"
    measures = {
        "checkpointing": plan.checkpoint_above < max(plan.micro_batch_tokens, config.model.max_model_len),
        "offload": plan.offload_optimizer,
    }
    return " and ".join(name for name, is_used in measures.items() if is_used) or "fits"


def row(name: str, lora: dict[str, object] | None) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**MODELS[name]).save_pretrained(folder)
        config = Config(run_dir="unused", model={"path": folder, "lora": lora, **TOKEN_LIMITS})
        footprint = measure(config)
        plans = [describe_plan(config, footprint, size * 10**9) for size in GPU_GIGABYTES]
    return [
        name,
        "full" if lora is None else "LoRA",
        gigabytes(footprint.weight_bytes + footprint.moment_bytes),
        *plans,
    ]


def page() -> str:
    header = ["model", "training", "trainer's state", *(f"{size} GB" for size in GPU_GIGABYTES)]
    with (  # The plan is for a machine with one GPU, whichever machine this runs on.
        mock.patch("rollbook.sync.colocation.share_a_gpu", return_value=True),
        mock.patch("rollbook.utils.host_memory.total_bytes", return_value=HOST_BYTES),
    ):
        rows = [header, ["---"] * len(header), *(row(name, lora) for lora in (None, {}) for name in MODELS)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return re.sub(r"(?m)^\| model \| training \|.*\n(\|.*\n)*", table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
