"""Time a GRPO step on one GPU, for `rollbook run` with its defaults and for TRL's GRPOTrainer with and without vLLM.

The models have real shapes and random weights, and their tokenizer is trained here on GSM8K, so nothing is downloaded.
A random model hardly ever stops, so each response has the full length. Responses are trained on anyway, and every
other one gets a reward of 1, so that the gradient is not zero. In `turns`, one token id in 64 ends a response instead.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
import yaml

import rollbook
from benchmarks.measuring import ROOT, Ratio, gsm8k, print_ratios, print_table, scratch
from benchmarks.shapes import SHAPES
from rollbook.explorer.workflows import Chat
from rollbook.launcher.run_dir import open_readonly

GROUPS, GROUP_SIZE, TURNS = 16, 8, 10
WARM_UP = 1  # Steps that are not timed.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Step = dict[str, float]


class Workload(NamedTuple):
    shape: str
    response_tokens: int
    steps: int
    lora: bool = False
    turns: bool = False

    def shrunk(self) -> "Workload":
        return self._replace(shape="tiny", response_tokens=self.response_tokens // (1 if self.turns else 32), steps=1)


WORKLOADS = {
    "step": Workload("qwen2.5-1.5b", 256, 5),
    "long": Workload("qwen2.5-1.5b", 2048, 1),
    "turns": Workload("qwen2.5-1.5b", 1024, 2, turns=True),
    "lora": Workload("qwen2.5-7b", 256, 2, lora=True),
}


async def ten_turns(task: rollbook.Task, chat: Chat) -> float:
    await chat.send(task.prompt)
    for turn in range(1, TURNS):
        await chat.send(f"The tool returned {turn}. Go on.")
    return float(chat.member % 2)


def alternate_rewards(experiences: list[rollbook.Experience]) -> list[rollbook.Experience]:
    return [record.replace(reward=float(number % 2)) for number, record in enumerate(experiences)]


def make_model(folder: Path, work: Workload) -> Path:
    """Save a random model. The variant that stops early differs only in the EOS ids of its generation config."""
    path = folder / work.shape
    if not path.exists():
        questions = (json.loads(line)["question"] for line in gsm8k().read_text().splitlines())
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(questions, 8000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
        names = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "chat_template": TEMPLATE}
        transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **names).save_pretrained(path)
        config = transformers.AutoConfig.for_model(**SHAPES[work.shape], bos_token_id=None, eos_token_id=1)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
        torch.cuda.empty_cache()
    eos_ids = list(range(1, SHAPES[work.shape]["vocab_size"], 64)) if work.turns else [1]
    transformers.GenerationConfig(eos_token_id=eos_ids).save_pretrained(path)
    return path


def write_config(folder: Path, name: str, work: Workload) -> Path:
    model = {"path": str(make_model(folder, work)), "max_response_tokens": work.response_tokens}
    settings = {
        "run_dir": str(folder / name),
        "max_restarts": 0,
        "model": model | ({"lora": {}} if work.lora else {}),
        "tasks": {"path": str(gsm8k())},
        "explorer": {"group_size": GROUP_SIZE, "truncated_reward": 0.0}
        | ({"workflow": f"{__spec__.name}:ten_turns", "reward": []} if work.turns else {}),
        "operators": [] if work.turns else [f"{__spec__.name}:alternate_rewards"],
        "trainer": {"steps": WARM_UP + work.steps, "groups_per_step": GROUPS},
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    return path


def logged_steps(run_dir: Path) -> list[Step]:
    steps: dict[int, Step] = {}
    sql = "SELECT m.step, name, value, a.created_at FROM metrics m JOIN acks a ON a.step = m.step ORDER BY m.step"
    with suppress(rollbook.RollbookError), open_readonly(str(run_dir)) as storage, storage.query(sql) as (_, rows):
        for step, name, value, ended in rows:
            steps.setdefault(step, {"ended": ended})[name] = value
    return list(steps.values())


def run_rollbook(config: Path, work: Workload) -> list[Step]:
    """Return the timed steps. The run is then killed, since saving a large model takes longer than all its steps."""
    log, began = config.with_suffix(".log"), time.time()
    command = [sys.executable, "-m", "rollbook.cli", "run", config, f"trainer.steps={WARM_UP + work.steps + 5}"]
    with log.open("w") as output, subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as launcher:
        try:
            while len(steps := logged_steps(config.with_suffix(""))) < WARM_UP + work.steps:
                if launcher.poll() is not None:
                    raise SystemExit(f"{log.read_text()[-4000:]}\nThe run of {config.stem} failed.")
                time.sleep(0.5)
        finally:
            launcher.kill()  # Its workers end with it.
    time.sleep(2)
    markers = ["Decoding ", "Training ", "Micro-batches ", "out of memory"]
    markers += [" is off: ", "masked blocks", "padded batches", "by files"]  # These lines report a slower fallback.
    print(*(line for line in log.read_text().splitlines() if any(marker in line for marker in markers)), sep="\n")
    first, *timed = steps[: WARM_UP + work.steps]
    start_up = first["ended"] - began - first["time/train"] - first.get("time/generate", 0)
    return [step | {"start_up": start_up} for step in timed]


def trl_seconds(config: Path, *flags: str) -> float:
    results = config.with_suffix(".json")
    command = [sys.executable, "-m", "benchmarks.systems.trl_grpo", config, results, "--alternate-rewards", *flags]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{process.stderr[-4000:]}\nTRL failed.")
    return median(step["seconds"] for step in json.loads(results.read_text())["steps"][WARM_UP:])


def peak_flop_rate() -> float:
    size, device = (8192, "cuda") if torch.cuda.is_available() else (256, "cpu")
    matrix, seconds = torch.randn(size, size, dtype=torch.bfloat16, device=device), []
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    del matrix
    torch.cuda.empty_cache()
    return 2 * size**3 / min(seconds)


def update_flop(shape: dict[str, Any], tokens: float) -> float:
    """Count six operations per matmul weight and sampled token. Prompts and attention are not counted."""
    heads = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"]) * shape["head_dim"]
    per_hidden = shape["num_hidden_layers"] * (heads + 3 * shape["intermediate_size"]) + shape["vocab_size"]
    return float(6 * shape["hidden_size"] * per_hidden * tokens)


def measure(folder: Path, name: str, work: Workload) -> float:
    steps = run_rollbook(write_config(folder, name, work), work)
    step = {key: median(logged.get(key, 0) for logged in steps) for key in steps[-1]}
    overhead = 1 - (step["time/generate"] + step["time/train"]) / step["time/step"]
    shown = ["time/step", "time/generate", "time/train", "time/publish", "time/load_weights", "train/tokens"]
    shown += ["rollout/tokens_per_second", "rollout/preemptions", "train/logprob_gap", "start_up"]
    shown += ["memory/explorer_peak_gb", "memory/trainer_peak_gb"]
    print_table((f"{name}: {work.shape}", "median"), [(key, f"{step[key]:,.4g}") for key in shown if key in step])
    if name != "step":
        return step["time/step"]
    utilization = update_flop(SHAPES[work.shape], step["train/tokens"]) / step["time/train"] / peak_flop_rate()
    rows = [
        ("a whole step, seconds", step["time/step"], "2.5", "1.5"),
        ("decoding, tokens per second", step["rollout/tokens_per_second"], "35,000", "60,000"),
        ("the update, % of the GPU's best measured matmul rate", 100 * utilization, "35", "50"),
        ("sync, GPU handover and buffer, % of a step", 100 * overhead, "10", "5"),
        ("from the command to the first step, seconds", step["start_up"], "45", "20"),
    ]
    print_table(
        ("", "measured", "target on an H100", "stretch goal"), [(row[0], f"{row[1]:,.1f}", *row[2:]) for row in rows]
    )
    return step["time/step"]


def compare_with_trl(folder: Path, work: Workload, rollbook_seconds: float) -> None:
    config = write_config(folder, "trl", work._replace(steps=2))
    print_ratios([Ratio("TRL's step over Rollbook's", trl_seconds(config) / rollbook_seconds, 5, 10)])
    if importlib.util.find_spec("vllm"):
        print_ratios([Ratio("the same with vLLM", trl_seconds(config, "--vllm") / rollbook_seconds, 1.5, 2)])
    else:
        print("vLLM is not installed, so TRL was not run with it.")


@contextmanager
def recording_failure(failures: list[str]) -> Iterator[None]:
    """Record a failure and continue with the other measurements, because GPU time is scarce."""
    try:
        yield
    except SystemExit as failure:
        print(failure, flush=True)
        failures.append(str(failure).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--tests", action="store_true", help="run the GPU tests while the kernels are first compiled")
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, which also runs on a CPU")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    works = {name: work.shrunk() if options.tiny else work for name, work in WORKLOADS.items()}
    failures: list[str] = []
    with scratch() as folder:
        pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--numprocesses", "6", "tests/gpu"]
        tests = subprocess.Popen(pytest, cwd=ROOT) if options.tests else None
        with recording_failure(failures):  # This run fills the compiler's caches, and is not timed.
            cold = works["step"]._replace(steps=1)
            run_rollbook(write_config(folder, "cold", cold), cold)
        if tests and tests.wait():
            failures.append("The GPU tests failed.")
        seconds = {}
        for name in options.work:
            with recording_failure(failures):
                seconds[name] = measure(folder, name, works[name])
        if "step" in seconds and not options.alone:
            with recording_failure(failures):
                compare_with_trl(folder, works["step"], seconds["step"])
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
