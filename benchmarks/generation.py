"""Tokens a second of the torch engine, beside vLLM's CPU build through its own offline API.

Each samples 8 replies of exactly 64 tokens, with logprobs, to each of 8 GSM8K questions: once to warm up with a few
tokens, and then twice on new questions. `make .venv-vllm/.installed` installs the peer.
"""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.measuring import MODEL, ROOT, Ratio, gsm8k, print_ratios, print_table

PROMPTS, SAMPLES, NEW_TOKENS, ROUNDS = 8, 8, 64, 2
Generate = Callable[[list[list[int]], int], int]  # from prompts and a length to the number of tokens sampled


def ours() -> Generate:
    from rollbook.config import Config
    from rollbook.engines import TorchEngineConfig
    from rollbook.engines.base import Request

    engine = TorchEngineConfig().start(Config(run_dir="unused", model={"path": MODEL, "max_model_len": 512}))
    engine.tokenizer.eos_ids = set()

    async def generate(prompts: list[list[int]], length: int) -> int:
        requests = [Request(tokens=each, max_tokens=length, seed=seed) for seed, each in enumerate(prompts * SAMPLES)]
        requests.sort(key=lambda request: request.tokens)
        return sum(len(each.tokens) for each in await asyncio.gather(*map(engine.generate, requests)))

    return lambda prompts, length: asyncio.run(generate(prompts, length))


def theirs() -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**31, max_model_len=512)

    def generate(prompts: list[list[int]], length: int) -> int:
        sampling = SamplingParams(n=SAMPLES, max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False)
        results = llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
        return sum(len(each.token_ids) for result in results for each in result.outputs)

    return generate


def rate(generate: Generate) -> float:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with gsm8k().open() as file:
        asked = [[{"role": "user", "content": json.loads(line)["question"]}] for line in itertools.islice(file, 99)]
    prompts = iter(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    generate([next(prompts), next(prompts)], 4)
    began = time.perf_counter()
    count = sum(generate(list(itertools.islice(prompts, PROMPTS)), NEW_TOKENS) for _ in range(ROUNDS))
    assert count == ROUNDS * PROMPTS * SAMPLES * NEW_TOKENS
    return count / (time.perf_counter() - began)


def measure(python: object, side: str) -> float:
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([str(python), "-m", __spec__.name, side], cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    return float(done.stdout.rpartition("tokens a second: ")[2].split()[0])


def main() -> None:
    if sys.argv[1:]:
        print("tokens a second:", rate({"ours": ours, "theirs": theirs}[sys.argv[1]]()))
        return
    rates = {"vLLM": measure(ROOT / ".venv-vllm/bin/python", "theirs"), "Rollbook": measure(sys.executable, "ours")}
    print_table(("", "tokens a second"), [(name, f"{value:.0f}") for name, value in rates.items()])
    print_ratios([Ratio("Rollbook's rate over vLLM's", rates["Rollbook"] / rates["vLLM"], 1.3, 2)])


if __name__ == "__main__":
    main()
