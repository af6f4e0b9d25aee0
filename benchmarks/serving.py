"""Compare the tokens per second of concurrent HTTP clients with those of the `single_turn` workflow, on one engine.

Each client is an `openai.AsyncOpenAI` with an episode and a key of its own, in a second process. The two methods get
the same prompts, and take turns for two rounds each. Every response has exactly `--tokens` tokens.
"""

import argparse
import asyncio
import contextlib
import json
import sys
import time
from subprocess import PIPE

from benchmarks.measuring import MODEL, Ratio, print_ratios, print_table

ROUNDS = 2


def prompts(count: int, round_number: int) -> list[str]:
    """Return new prompts for each round, so that none is in the engine's cache."""
    return [f"{round_number * count + number} is a number. Tell a story about it." for number in range(count)]


async def run_clients() -> None:
    """For each line of URLs, keys and prompts on standard input, make the calls at once and print the tokens."""
    import openai

    shared = openai.AsyncOpenAI(api_key="unused", timeout=3600, max_retries=0)
    print(shared.chat.completions is not None, flush=True)  # The SDK imports a resource at its first use.

    async def ask(url: str, key: str, prompt: str) -> int:
        client = shared.with_options(base_url=url, api_key=key)
        response = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": prompt}])
        assert response.usage
        return response.usage.completion_tokens

    for line in sys.stdin:
        print(sum(await asyncio.gather(*(ask(*call) for call in json.loads(line)))), flush=True)


async def compare(model: str, client_count: int, tokens: int) -> None:
    from rollbook import Task
    from rollbook.config import Config
    from rollbook.engines import TorchEngineConfig
    from rollbook.explorer.chat import Chat
    from rollbook.explorer.session import SamplingConfig, run_workflow
    from rollbook.explorer.workflows import single_turn

    config = Config(run_dir="unused", model={"path": model, "max_model_len": 512, "max_response_tokens": tokens})
    engine = TorchEngineConfig().start(config)
    engine.tokenizer.eos_ids = set()
    command = [sys.executable, "-m", "benchmarks.serving", "--as-clients"]
    clients = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    assert clients.stdin and clients.stdout
    await clients.stdout.readline()

    def new_chat(member: int) -> Chat:
        return Chat(engine, SamplingConfig.of(config, evaluating=False), "task", "group", member)

    async def by_workflow(texts: list[str]) -> int:
        runs = (run_workflow(single_turn, Task(prompt=text), new_chat(n), 3600) for n, text in enumerate(texts))
        return sum(int(episode.records[0].action_mask.sum()) for [episode] in await asyncio.gather(*runs))

    async def by_http(texts: list[str]) -> int:
        async with contextlib.AsyncExitStack() as stack:
            apis = [await stack.enter_async_context(new_chat(member).endpoint()) for member in range(len(texts))]
            calls = [(api.url, api.key, text) for api, text in zip(apis, texts, strict=True)]
            clients.stdin.write(json.dumps(calls).encode() + b"\n")
            return int(await clients.stdout.readline())

    await by_http(["Warm up."])
    seconds = {by_workflow: 0.0, by_http: 0.0}
    for round_number, method in enumerate([by_workflow, by_http, by_http, by_workflow]):
        start = time.perf_counter()
        assert await method(prompts(client_count, round_number + 4)) == client_count * tokens
        seconds[method] += time.perf_counter() - start
    clients.stdin.close()
    await clients.wait()
    workflow_rate, http_rate = (ROUNDS * client_count * tokens / total for total in seconds.values())
    rows = [("single_turn", f"{workflow_rate:.0f}"), (f"{client_count} HTTP clients", f"{http_rate:.0f}")]
    print_table(("", "tokens/s"), rows)
    print_ratios([Ratio("HTTP clients / single_turn", http_rate / workflow_rate, target=0.9)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--as-clients", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    asyncio.run(run_clients() if options.as_clients else compare(options.model, options.clients, options.tokens))
