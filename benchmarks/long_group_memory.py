"""Measure the peak memory of the explorer and of the trainer for one group of long agent episodes, at two lengths.

The engine is scripted and the trainer stops short of the model, so only the records and their batching are measured.
Each measurement runs in a process of its own, and needs Linux.
"""

import asyncio
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rollbook import Buffer, Task, open_buffer
from rollbook.buffer import write
from rollbook.config import Config
from rollbook.engines.base import Generation, LanguageEngine, Request
from rollbook.explorer.chat import Chat
from rollbook.explorer.rollout import RolloutRunner
from rollbook.operators.pipeline import Pipeline
from rollbook.policy import prefix_tree
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.utils.token_arrays import SharedSequences
from tests.explorer import stage

EPISODES, OBSERVATION_TOKENS, RESPONSE_TOKENS, CONTEXT = 16, 868, 200, 2**17  # The template adds 20 tokens per turn.


class ScriptedEngine(LanguageEngine):
    def __init__(self, policy: LanguagePolicy) -> None:
        self.tokenizer, self.max_model_len = policy.tokenizer, CONTEXT

    async def load(self, weights: object) -> None: ...

    def abort(self, request: Request) -> None: ...

    async def generate(self, request: Request) -> Generation:
        letters = np.random.default_rng(request.seed).integers(70, 90, RESPONSE_TOKENS - 1).tolist()
        tokens = [*letters, *self.tokenizer.eos_ids]
        return Generation(tokens, [-0.5] * len(tokens), [1] * len(tokens), "stop", "eos")


async def agent(task: Task, chat: Chat) -> float:
    rng = np.random.default_rng(chat.member)
    for _ in range(task.row["turns"]):
        await chat.send(rng.integers(97, 123, OBSERVATION_TOKENS, np.uint8).tobytes().decode())
        chat.reward_step(-0.01)
    return float(chat.member % 2)


def explore(policy: LanguagePolicy, buffer: Buffer, turns: int) -> None:
    explorer = {"workflow": "benchmarks.long_group_memory:agent", "reward": []}
    settings = {"run_dir": "unused", "model": {"path": "unused"}, "operators": ["drop_duplicates"]}
    config = Config.model_validate({**settings, "explorer": explorer})

    async def generate_and_store() -> None:
        task = Task(id="task", row={"turns": turns})
        rollout = await RolloutRunner(config, ScriptedEngine(policy)).start(task, "group", EPISODES)
        if rollout.failures or not rollout.group:
            raise RuntimeError(f"The episodes failed: {rollout.failures[:1]}")
        filter_result = await Pipeline.from_config(config).apply(rollout.group)
        buffer._storage.write(write.put, [write.GroupInsert(rollout.group, filter_result)])

    asyncio.run(generate_and_store())


def batch(policy: LanguagePolicy, buffer: Buffer, turns: int) -> None:
    records = buffer.lease(1).groups[0].experiences
    if len(records) != EPISODES * turns or any(map(policy.validate_record, records)):
        raise RuntimeError("The stored group cannot be trained on.")
    for positions in policy.micro_batches(records, 2048):
        contexts = SharedSequences(policy._context(records[position]) for position in positions)
        prefix_tree.merge(SharedSequences(contexts[position] for position in prefix_tree.tree_order(contexts)))


def peak_mib(work: Callable[..., None], url: str, turns: int) -> float:
    def resident(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    policy = stage.policy()
    policy.max_model_len = CONTEXT
    with open_buffer(url) as buffer:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = resident("VmRSS")
        work(policy, buffer, turns)
        return resident("VmHWM") - before


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for turns in (30, 60):
            url = f"sqlite:///{folder}/{turns}.db"
            explorer, trainer = (pool.apply(peak_mib, (work, url, turns)) for work in (explore, batch))
            print(f"{EPISODES} episodes of {turns} turns: explorer {explorer:.0f} MiB, trainer {trainer:.0f} MiB")


if __name__ == "__main__":
    main()
