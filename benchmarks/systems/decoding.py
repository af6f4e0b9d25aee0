"""Time the torch engine on 4 groups of 8 sequences, and print the result as JSON.

It uses whichever Rollbook is on PYTHONPATH. The arguments are a model's folder, the number of new tokens, and
`--release` if that Rollbook is release 91609e0, whose engines lie elsewhere.
"""

import asyncio
import json
import random
import sys
import time

import rollbook
from rollbook.config import Config

if "--release" in sys.argv:
    from rollbook.explorer.engines import running as open_engine
    from rollbook.explorer.engines.base import Request
else:
    from rollbook.engines import open_engine
    from rollbook.engines.base import Request

GROUPS, GROUP_SIZE, PROMPT_TOKENS = 4, 8, 48


async def measure(model: str, new_tokens: int) -> dict[str, object]:
    prompts = [random.Random(group).choices(range(100, 5000), k=PROMPT_TOKENS) for group in range(GROUPS)]
    requests = [
        Request(tokens=prompts[number // GROUP_SIZE], max_tokens=new_tokens, seed=number)
        for number in range(GROUPS * GROUP_SIZE)
    ]
    async with open_engine(Config(run_dir="unused", model={"path": model})) as engine:
        await engine.generate(Request(tokens=[7, 8, 9], max_tokens=2, seed=0))  # This warms the engine up.
        began = time.perf_counter()
        generations = await asyncio.gather(*map(engine.generate, requests))
        seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "tokens": sum(len(generation.tokens) for generation in generations),
        "code": rollbook.__file__,
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1], int(sys.argv[2])))))
