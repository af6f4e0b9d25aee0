"""Measure the seconds that each sync method takes to send SmolLM2-135M in float32 (538 MB), on one machine.

A sync is the trainer's `time/publish` followed by the explorer's `time/load_weights`. The results are medians, after
two syncs to warm up. Without GPUs, `nccl` is TCP over loopback, and `cuda_ipc` is shared host memory.
For `--engine vllm`, run this script with .venv-vllm's Python.
"""

import argparse
import subprocess
import sys
from statistics import median

from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table, scratch
from rollbook import open_buffer

SETTINGS = [
    *("tasks.eval_path=null", "operators=[]", "model.max_response_tokens=4", "explorer.temperature=0.7"),
    *("explorer.group_size=2", "explorer.reward=benchmarks.weight_sync:zero_reward", "trainer.groups_per_step=1"),
    *("trainer.algorithm={name: grpo, entropy_coef: 0.1}", "trainer.steps=6"),  # Every step changes the weights.
]


def zero_reward(response: str, task: object) -> float:
    return 0.0


def measure(engine: str, method: str) -> tuple[float, float, float]:
    with scratch() as folder:
        command = [sys.executable, "-m", "rollbook.cli", "run", "configs/quickstart.yaml", f"run_dir={folder}"]
        command += [*SETTINGS, f"explorer.engine={engine}", f"sync.method={method}"]
        if (process := subprocess.run(command, cwd=ROOT, capture_output=True, text=True)).returncode:
            raise SystemExit(process.stderr[-4000:])
        with open_buffer(f"sqlite:///{folder}/book.db") as buffer:
            publish, load, gaps = (
                [row["value"] for row in buffer.query(f"SELECT value FROM metrics WHERE name = '{name}' ORDER BY step")]
                for name in ("time/publish", "time/load_weights", "train/logprob_gap")
            )
    return median(publish[2:]), median(load[2:]), max(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="torch")
    engine = parser.parse_args().engine
    results = {method: measure(engine, method) for method in ("checkpoint", "nccl", "cuda_ipc")}
    rows = [(method, f"{publish:.2f}", f"{load:.2f}", f"{gap:.1e}") for method, (publish, load, gap) in results.items()]
    print_table((engine, "publish", "load", "largest logprob gap"), rows)
    print_ratios([Ratio("nccl's time over checkpoint's", sum(results["nccl"][:2]) / sum(results["checkpoint"][:2]))])


if __name__ == "__main__":
    main()
