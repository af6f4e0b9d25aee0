"""Measure a trainer rank's peak memory while it loads a model, with one rank and with four.

The model is a random Qwen3 that is stored in bfloat16. The peak is the largest resident size of any rank, from the
start of its process until the learner is ready to train. It includes Python, torch and the pages of the model's file
that the rank has read. On a CPU a rank's shards are in that memory too, whereas with a GPU they would be on the GPU.
It needs Linux.
"""

import argparse
import multiprocessing
import os
import re
from pathlib import Path

import torch
import transformers

from benchmarks.measuring import MODEL, ROOT, Ratio, print_ratios, print_table, scratch
from rollbook.config import load_config
from rollbook.launcher.local import free_port, torchrun_variables
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.distributed import make_learner

RANKS = 4


def memory(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def save_model(folder: Path, layers: int) -> None:
    """Save a model with the layers of Qwen3-1.7B, and SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_hidden_layers=layers, tie_word_embeddings=True, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def load_as_rank(variables: dict[str, str], folder: Path, dtype: str) -> tuple[int, int]:
    """Return this process's resident size before the load, and its peak."""
    os.environ.update(variables)
    settings = [f"run_dir={folder}/run", f"model.path={folder}", f"model.dtype={dtype}", "trainer.device=cpu"]
    config = load_config(ROOT / "configs/quickstart.yaml", settings)
    dist = DistContext.from_environment("cpu")
    before = memory("VmRSS")
    make_learner(config, dist)
    peak = memory("VmHWM")
    dist.all_gather_object("loaded")
    dist.close()
    return before, peak


def measure(folder: Path, dtype: str, size: int) -> tuple[int, int]:
    master = "127.0.0.1", free_port("127.0.0.1")
    arguments = [(torchrun_variables(rank, size, rank, master), folder, dtype) for rank in range(size)]
    with multiprocessing.get_context("spawn").Pool(size) as pool:
        return max(pool.starmap(load_as_rank, arguments, chunksize=1), key=lambda sizes: sizes[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28, help="each has 50 million parameters")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="the compute precisions")
    options = parser.parse_args()
    rows, ratios = [], []
    with scratch() as folder:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(save_model, (folder, options.layers))
        for dtype in options.dtypes:
            peaks = {}
            for size in (1, RANKS):
                before, peaks[size] = measure(folder, dtype, size)
                rows.append((dtype, str(size), f"{before / 1e9:.2f}", f"{peaks[size] / 1e9:.2f}"))
            name = f"a rank's peak at {RANKS} ranks over one, in {dtype}"
            ratios.append(Ratio(name, peaks[RANKS] / peaks[1], 0.4, at_most=True))
    print_table(("compute precision", "ranks", "GB before loading", "peak GB"), rows)
    print_ratios(ratios)


if __name__ == "__main__":
    main()
