"""Compare the seconds per GRPO step and the peak memory of `rollbook run` and TRL's GRPOTrainer, on the CPU.

The two systems run one after the other from one config: the same model in float32, tasks in the same order, and the
same reward and learning rate. Every sample is trained on, whatever its advantage, and a truncated one scores 0. Neither
system has a KL term or gradient checkpointing, or saves a checkpoint in a timed step. Rollbook's step includes the
buffer and the weight sync, and its memory is that of all its processes over the whole run. The systems draw different
samples, so the table gives the number of tokens that each one sampled.
"""

import argparse
import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import yaml

import rollbook
from benchmarks.measuring import (
    MODEL,
    ROOT,
    Ratio,
    flop_rate,
    gsm8k,
    print_ratios,
    print_table,
    run_for_peak_memory,
    scratch,
)
from benchmarks.systems import timed_engine
from rollbook.buffer import read
from rollbook.coordinator import batches

WARM_UP = 1  # steps
Steps = list[dict[str, float]]


class Workload(NamedTuple):
    groups: int
    new_tokens: int
    steps: int
    speed: tuple[float, float]  # the target and the stretch goal
    memory: tuple[float, ...] = ()


WORKLOADS = {"sums": Workload(4, 16, 7, (6, 8), (0.7, 0.5)), "gsm8k": Workload(2, 128, 2, (2.5, 3))}


def settings(folder: Path, name: str, steps: int) -> dict[str, Any]:
    work, tasks = WORKLOADS[name], gsm8k() if name == "gsm8k" else ROOT / "configs" / "sums" / "train.jsonl"
    engine = f"{timed_engine.__name__}:TimedEngineConfig"
    return {
        "run_dir": str(folder / "run"),
        "max_restarts": 0,
        "model": {"path": MODEL, "max_model_len": 512, "max_response_tokens": work.new_tokens},
        "tasks": {"path": str(tasks)},
        "explorer": {"engine": engine, "reward": "math", "group_size": 8, "temperature": 1.0, "truncated_reward": 0.0},
        "trainer": {"steps": steps, "groups_per_step": work.groups, "learning_rate": 3e-6, "save_every": steps + 1},
    }


def run(folder: Path, *arguments: str | Path) -> int:
    print(f"running {arguments[0]} ...", flush=True)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return run_for_peak_memory([sys.executable, "-m", *map(str, arguments)], env, folder / "output.log")


def read_steps(run_dir: Path) -> Steps:
    generating, steps = timed_engine.seconds_by_version(run_dir), []
    with rollbook.open_buffer(f"sqlite:///{run_dir}/book.db") as buffer:
        for row in buffer.query("SELECT step, created_at FROM acks ORDER BY step"):
            metrics = buffer.query(f"SELECT name, value FROM metrics WHERE step = {row['step']}")
            step = {metric["name"]: metric["value"] for metric in metrics}
            group_pks = buffer._storage.read(batches.groups_of_step, row["step"])
            groups = buffer._storage.read(read.load_groups, group_pks).groups
            records = [record for group in groups for record in group.experiences]
            step |= {"seconds": step["time/step"], "samples": len(records), "tokens": step["train/tokens"]}
            step |= {"generating": generating[row["step"] - 1], "end": row["created_at"], "flop": flop(records)}
            steps.append(step)
    return steps


def flop(records: list[rollbook.Experience]) -> float:
    """Count the FLOPs of the required matmuls: each prefix costs one forward pass to sample, and three to train."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    body = config.num_hidden_layers * config.hidden_size * (heads + 3 * config.intermediate_size)
    prefixes = [
        (record.tokens[:end].tobytes(), record.action_mask[end])
        for record in records
        for end in range(1, len(record.tokens))
    ]
    scored = {prefix for prefix, is_sampled in prefixes if is_sampled}
    return 8 * (body * len(dict(prefixes)) + config.vocab_size * config.hidden_size * len(scored))


def row(name: str, steps: Steps, memory: int) -> list[str]:
    seconds = [step["seconds"] for step in steps]
    counts = [f"{mean(step[key] for step in steps):.0f}" for key in ("samples", "tokens")]
    return [name, f"{median(seconds):.2f}", f"{min(seconds):.2f}-{max(seconds):.2f}", *counts, f"{memory / 1e9:.2f}"]


def print_shares(steps: Steps, rate: float) -> None:
    def share(*names: str) -> float:
        return sum(step[name] for step in steps for name in names) / sum(step["seconds"] for step in steps)

    shares = {
        "generating": share("generating"),
        "training": share("time/train"),
        "sync": share("time/publish", "time/load_weights"),
        "all else: buffer, rewards, polling": 1
        - share("generating", "time/train", "time/publish", "time/load_weights"),
        f"required matmuls at {rate / 1e9:.0f} GFLOPS": share("flop") / rate,
    }
    print_table(("of Rollbook's step", "share"), [(name, f"{value:.1%}") for name, value in shares.items()])


def compare(name: str, count: int, alone: bool) -> None:
    work, trl_steps = WORKLOADS[name], []
    with scratch() as folder:
        config = folder / "config.yaml"
        config.write_text(yaml.safe_dump(settings(folder, name, WARM_UP + count)))
        if not alone:
            trl_memory = run(folder, "benchmarks.systems.trl_grpo", config, folder / "trl.json")
            trl_steps = json.loads((folder / "trl.json").read_text())["steps"][WARM_UP:]
        rate, began = flop_rate(), time.time()
        rollbook_memory = run(folder, "rollbook.cli", "run", config)
        rate, (first, *rollbook_steps) = max(rate, flop_rate()), read_steps(folder / "run")

    print(f"\n{name}: {MODEL}, torch {version('torch')}, {os.cpu_count()} cores; median of {count} step(s)")
    header = ("", "seconds per step", "range", "samples per step", "tokens sampled per step", "peak memory, GB")
    peer = [row(f"TRL {version('trl')}", trl_steps, trl_memory)] if trl_steps else []
    print_table(header, [row("Rollbook", rollbook_steps, rollbook_memory), *peer])
    print_shares(rollbook_steps, rate)
    start_up = first["end"] - began - first["time/train"] - first["generating"]
    print(f"\nFrom the command to the first step's start: {start_up:.1f} s; to its end: {first['end'] - began:.1f} s")
    if trl_steps:
        speed = median(step["seconds"] for step in trl_steps) / median(step["seconds"] for step in rollbook_steps)
        memory = Ratio("Rollbook's memory over TRL's", rollbook_memory / trl_memory, *work.memory, at_most=True)
        print_ratios([Ratio("TRL's step time over Rollbook's", speed, *work.speed), memory])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, help="timed steps, after one to warm up")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    options = parser.parse_args()
    for name in options.work:
        compare(name, options.steps or WORKLOADS[name].steps, options.alone)


if __name__ == "__main__":
    main()
