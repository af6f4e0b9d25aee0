"""Compare the tokens per second of the torch engine and of vLLM's CPU build, which runs through its offline API.

Each engine samples 8 responses of exactly 64 tokens, with logprobs, to each of 8 GSM8K questions. It warms up on a few
tokens, and is then timed twice on new questions. `make .venv-vllm/.installed` installs vLLM.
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
Generate = Callable[[list[list[int]], int], int]  # It takes prompts and a length, and returns the tokens sampled.


def start_rollbook() -> Generate:
    from rollbook.config import Config
    from rollbook.engines import TorchEngineConfig
    from rollbook.engines.base import Request

    engine = TorchEngineConfig().start(Config(run_dir="unused", model={"path": MODEL, "max_model_len": 512}))
    engine.tokenizer.eos_ids = set()

    async def generate(prompts: list[list[int]], length: int) -> int:
        requests = [
            Request(tokens=prompt, max_tokens=length, seed=seed) for seed, prompt in enumerate(prompts * SAMPLES)
        ]
        requests.sort(key=lambda request: request.tokens)
        return sum(len(output.tokens) for output in await asyncio.gather(*map(engine.generate, requests)))

    return lambda prompts, length: asyncio.run(generate(prompts, length))


def start_vllm() -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**31, max_model_len=512)

    def generate(prompts: list[list[int]], length: int) -> int:
        sampling = SamplingParams(n=SAMPLES, max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return generate


def rate(generate: Generate) -> float:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with gsm8k().open() as file:
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in itertools.islice(file, 99)]
    prompts = iter(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
    generate([next(prompts), next(prompts)], 4)
    began = time.perf_counter()
    count = sum(generate(list(itertools.islice(prompts, PROMPTS)), NEW_TOKENS) for _ in range(ROUNDS))
    assert count == ROUNDS * PROMPTS * SAMPLES * NEW_TOKENS
    return count / (time.perf_counter() - began)


def measure(python: object, system: str) -> float:
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [str(python), "-m", __spec__.name, system], cwd=ROOT, env=env, capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr[-4000:])
    return float(process.stdout.rpartition("tokens per second: ")[2].split()[0])


def main() -> None:
    if sys.argv[1:]:
        print("tokens per second:", rate({"rollbook": start_rollbook, "vllm": start_vllm}[sys.argv[1]]()))
        return
    rates = {"vLLM": measure(ROOT / ".venv-vllm/bin/python", "vllm"), "Rollbook": measure(sys.executable, "rollbook")}
    print_table(("", "tokens per second"), [(name, f"{value:.0f}") for name, value in rates.items()])
    print_ratios([Ratio("Rollbook's rate over vLLM's", rates["Rollbook"] / rates["vLLM"], 1.3, 2)])


if __name__ == "__main__":
    main()
