"""Seconds a GRPO step and peak memory: `rollbook run` beside TRL's GRPOTrainer, one after the other, on the CPU.

Both sides read one config: the same model in float32, tasks in the same order, the same reward and learning rate.
Every sample is trained, and a cut-off one scores 0. Neither has a KL term or gradient checkpointing, or saves a
checkpoint in a timed step. Rollbook's step includes the buffer and the weight sync, and its memory is that of all
its processes over the whole run. The sides draw different samples, so the table gives the tokens that each sampled.
"""

import argparse
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median
from typing import Any

import yaml

import rollbook
from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table, run_for_peak_memory, scratch

WARM_UP = 1  # steps
TARGET = 3
STEPS = """
    SELECT value AS seconds, count(*) AS samples, sum(response_tokens) AS tokens
    FROM metrics JOIN training_log USING (step) JOIN experiences ON experiences.id = experience_id
    WHERE name = 'time/step' GROUP BY step, value ORDER BY step
"""


def work(folder: Path, model: str, steps: int) -> dict[str, Any]:
    return {
        "run_dir": str(folder / "run"),
        "seed": 0,
        "max_restarts": 0,
        "model": {"path": model, "max_model_len": 256, "max_response_tokens": 16},
        "tasks": {"path": str(ROOT / "configs" / "sums" / "train.jsonl")},
        "explorer": {"reward": "math", "group_size": 8, "temperature": 1.0, "truncated_reward": 0.0},
        "trainer": {"steps": steps, "groups_per_step": 4, "learning_rate": 3e-6, "save_every": steps + 1},
    }


def run(folder: Path, *arguments: str | Path) -> int:
    print(f"running {arguments[0]} ...", flush=True)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return run_for_peak_memory([sys.executable, "-m", *map(str, arguments)], env, folder / "output.log")


def row(name: str, steps: list[dict[str, float]], memory: int) -> list[str]:
    seconds = [step["seconds"] for step in steps]
    counts = [f"{mean(step[key] for step in steps):.0f}" for key in ("samples", "tokens")]
    return [name, f"{median(seconds):.2f}", f"{min(seconds):.2f}-{max(seconds):.2f}", *counts, f"{memory / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    with scratch() as folder:
        config = folder / "config.yaml"
        config.write_text(yaml.safe_dump(work(folder, options.model, WARM_UP + options.steps)))
        their_memory = run(folder, "benchmarks.sides.trl_grpo", config, folder / "trl.json")
        theirs = json.loads((folder / "trl.json").read_text())[WARM_UP:]
        our_memory = run(folder, "rollbook.cli", "run", config)
        with rollbook.open_buffer(f"sqlite:///{folder}/run/book.db") as buffer:
            ours = buffer.query(STEPS)[WARM_UP:]

    print(f"\n{options.model}, torch {version('torch')}, {os.cpu_count()} cores; median of {options.steps} step(s)")
    header = ("", "seconds a step", "range", "samples a step", "tokens sampled a step", "peak memory, GB")
    print_table(header, [row("Rollbook", ours, our_memory), row(f"TRL {version('trl')}", theirs, their_memory)])
    speed = median(step["seconds"] for step in theirs) / median(step["seconds"] for step in ours)
    memory = their_memory / our_memory
    print_ratios(
        [Ratio("TRL's step time over Rollbook's", speed, TARGET), Ratio("TRL's memory over Rollbook's", memory)]
    )


if __name__ == "__main__":
    main()
