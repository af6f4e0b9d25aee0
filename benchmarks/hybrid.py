"""Time a Qwen3.5-shaped model on the CPU: decoding against release 91609e0, and a GRPO step against TRL's GRPOTrainer.

The model is random, in float32, and has 133M parameters. It has 4 of Qwen3.5-0.8B's 24 layers at their full width:
three Gated DeltaNet layers and one attention layer. Its tokenizer and tied embeddings have SmolLM2's 49,152 tokens.

Decoding samples 32 tokens for each of 32 sequences, in 4 groups with prompts of 48 tokens, and includes the prefill.
The GRPO step is the `sums` workload of grpo_step.py: 4 groups of 8 responses of 16 tokens.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
import yaml

from benchmarks import grpo_step
from benchmarks.measuring import MODEL, ROOT, Ratio, print_ratios, print_table, scratch

RELEASE = "91609e0"
NEW_TOKENS, TIMED_STEPS = 32, 2
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TINY_SHAPE = {name: size // 16 if size >= 128 else min(size, 4) for name, size in SHAPE.items()}


def save_model(folder: Path, shape: dict[str, int]) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, tie_word_embeddings=True, **shape
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, torch {version('torch')}, {os.cpu_count()} cores: {shape}")
    return folder


def extract_release(folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE, "rollbook"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def decode(code: Path, model: Path, new_tokens: int, *flags: str) -> dict[str, Any]:
    """Time the Rollbook package that lies in the folder `code`."""
    print(f"decoding with {code} ...", flush=True)
    command = [sys.executable, ROOT / "benchmarks" / "systems" / "decoding.py", model, str(new_tokens), *flags]
    env = os.environ | {"PYTHONPATH": str(code), "CUDA_VISIBLE_DEVICES": ""}
    result: dict[str, Any] = json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
    if Path(result["code"]).parent != code / "rollbook":
        raise SystemExit(f"Python imported {result['code']} instead of the Rollbook in {code}.")
    return result | {"tokens_per_second": result["tokens"] / result["seconds"]}


def compare_decoding(folder: Path, model: Path, new_tokens: int) -> Ratio:
    release = decode(extract_release(folder / "release"), model, new_tokens, "--release")
    current = decode(ROOT, model, new_tokens)
    rows = [
        (name, f"{result['seconds']:.2f}", f"{result['tokens_per_second']:.0f}")
        for name, result in (("Rollbook", current), (f"release {RELEASE}", release))
    ]
    print_table(("decoding", "seconds", "tokens per second"), rows)
    return Ratio("decoding speed over the release's", current["tokens_per_second"] / release["tokens_per_second"], 5)


def compare_steps(folder: Path, model: Path, steps: int) -> Ratio:
    settings, config = grpo_step.settings(folder, "sums", grpo_step.WARM_UP + steps), folder / "config.yaml"
    settings["model"]["path"] = str(model)
    config.write_text(yaml.safe_dump(settings))
    trl_memory = grpo_step.run(folder, "benchmarks.systems.trl_grpo", config, folder / "trl.json")
    trl_steps = json.loads((folder / "trl.json").read_text())["steps"][grpo_step.WARM_UP :]
    memory = grpo_step.run(folder, "rollbook.cli", "run", config)
    rollbook_steps = grpo_step.read_steps(folder / "run")[grpo_step.WARM_UP :]
    rows = [
        grpo_step.row("Rollbook", rollbook_steps, memory),
        grpo_step.row(f"TRL {version('trl')}", trl_steps, trl_memory),
    ]
    print_table(
        ("GRPO", "seconds per step", "range", "samples per step", "tokens sampled per step", "peak memory, GB"), rows
    )
    speed = median(step["seconds"] for step in trl_steps) / median(step["seconds"] for step in rollbook_steps)
    return Ratio("TRL's step time over Rollbook's", speed, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="only check that the benchmark runs, on a far smaller model"
    )
    tiny = parser.parse_args().tiny
    with scratch() as folder:
        model = save_model(folder / "model", TINY_SHAPE if tiny else SHAPE)
        decoding = compare_decoding(folder, model, 3 if tiny else NEW_TOKENS)
        print_ratios([decoding, compare_steps(folder, model, 1 if tiny else TIMED_STEPS)])


if __name__ == "__main__":
    main()
