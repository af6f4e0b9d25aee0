"""Print torch's profile of the decoding and of the update in `gpu_step`'s step, with both in one process."""

import argparse
import asyncio
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from benchmarks import gpu_step
from benchmarks.measuring import scratch
from rollbook import Experience, Group, plugins
from rollbook.config import load_config
from rollbook.engines.base import Generation, Request
from rollbook.trainer.distributed import DistributedLearner

T = TypeVar("T")
PROMPT_TOKENS = 80


def profiled(name: str, work: Callable[[int], T]) -> T:
    """Call `work` three times: to warm up, to time, and under the profiler."""
    work(0)
    began = time.perf_counter()
    work(1)
    print(f"\n{name}: {time.perf_counter() - began:.3f} s")
    with torch.profiler.profile() as profile:
        result = work(2)
    for key in ("self_device_time_total", "self_cpu_time_total"):
        print(profile.key_averages().table(sort_by=key, row_limit=20, max_name_column_width=70))
    return result


def record_of(request: Request, generation: Generation) -> Experience:
    tokens = np.array([*request.tokens, *generation.tokens])
    logprobs, mask = np.pad(generation.logprobs, (PROMPT_TOKENS, 0)), np.arange(len(tokens)) >= PROMPT_TOKENS
    return Experience(tokens=tokens, action_mask=mask, logprobs=logprobs, reward=request.seed % 2, finish_reason="stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, which also runs on a CPU")
    work = gpu_step.WORKLOADS["step"].shrunk() if parser.parse_args().tiny else gpu_step.WORKLOADS["step"]
    logging.basicConfig(level=logging.WARNING)
    with scratch() as folder, asyncio.Runner() as runner:
        config = load_config(gpu_step.write_config(folder, "profile", work))
        config.run_dir.mkdir()
        engine = plugins.build("engine", "torch").start(config)

        async def generate(seed: int) -> list[Experience]:
            prompts = np.random.default_rng(seed).integers(2, 5000, (gpu_step.GROUPS, PROMPT_TOKENS)).tolist()
            requests = [
                Request(tokens=prompts[number // gpu_step.GROUP_SIZE], max_tokens=work.response_tokens, seed=number)
                for number in range(gpu_step.GROUPS * gpu_step.GROUP_SIZE)
            ]
            return list(map(record_of, requests, await asyncio.gather(*map(engine.generate, requests))))

        records = profiled("decoding", lambda seed: runner.run(generate(seed)))
        runner.run(engine.sleep())
        starts = range(0, len(records), gpu_step.GROUP_SIZE)
        groups = [Group(id=str(start), experiences=records[start : start + gpu_step.GROUP_SIZE]) for start in starts]
        with DistributedLearner(config, alone=True) as learner:
            profiled("the update", lambda step: learner.step(groups, step + 1))


if __name__ == "__main__":
    main()
