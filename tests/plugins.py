"""Components as a user would write them, for runs of the tiny model."""

import asyncio
import os
import re
import time
from pathlib import Path

from rollbook.buffer.storages import SqliteStorage
from rollbook.engines import TorchEngineConfig
from rollbook.policy.base import PolicyOutput
from rollbook.trainer.algorithms.grpo import GRPO


def ones(response, task):
    return response.count("1") - 0.01 * len(response)


def constant(response, task):
    return 1.0


def raises_on_bad_rows(response, task):
    if task.row.get("bad"):
        raise KeyError("no such verdict")
    return ones(response, task)


async def two_turns(task, chat):
    await chat.send(task.prompt)
    await chat.send("go")


async def slow_on_some_rows(task, chat):
    await chat.send(task.prompt)
    await asyncio.sleep(task.row.get("seconds", 0))


async def stuck_in_threads(task, chat):
    await chat.send(task.prompt)
    await asyncio.to_thread(time.sleep, task.row.get("seconds", 0))


async def crashes(task, chat):
    os._exit(7)


async def holds_the_interpreters_lock(task, chat):
    re.match("(a+)+b", "a" * 99)


def drop_all(experiences):
    return []


def drop_odd_tasks(experiences):
    return [record for record in experiences if int(record.task_id.partition(":")[2]) % 2 == 0]


def drop_every_third_task(experiences):
    return [record for record in experiences if int(record.task_id.partition(":")[2]) % 3]


def raises_while_file_exists(experiences, path):
    if Path(path).exists():
        raise ZeroDivisionError("not mended yet")
    return experiences


class SlowGRPO(GRPO):
    seconds: float = 0.2

    def weights(self, groups):
        time.sleep(self.seconds)
        return super().weights(groups)


def _note(log, word):
    with open(log, "a") as file:
        file.write(f"{word} ")


class NotingGRPO(GRPO):
    log: str

    def weights(self, groups):
        _note(self.log, "step")
        return super().weights(groups)


class NotingEngine(TorchEngineConfig):
    log: str

    def start(self, config):
        engine = super().start(config)
        sleep, wake = engine.sleep, engine.wake

        async def noted_sleep():
            await sleep()
            _note(self.log, "sleep")

        async def noted_wake():
            _note(self.log, "wake")
            await wake()

        engine.sleep, engine.wake = noted_sleep, noted_wake
        return engine


class PoisonedGRPO(GRPO):
    """Its loss is NaN for the groups named in `poisoned`, or for all."""

    poisoned: list[str] | None = None

    def advantages(self, group):
        bad = self.poisoned is None or group.id in self.poisoned
        return [float("nan") if bad else advantage for advantage in super().advantages(group)]


class Newest:
    order = "seq DESC"


class Reversing(SqliteStorage):
    def pack(self, groups):
        return [data[::-1] for data in super().pack(groups)]

    def unpack(self, data, texts):
        return super().unpack(data[::-1], texts)


class ReversedStorage:
    def default_url(self, run_dir):
        return f"reversed://{run_dir}/reversed.db"

    def open(self, url, read_only):
        return Reversing(Path(url.removeprefix("reversed://")), read_only)


class Doors:
    """A policy that is no language model: it sees a number, and picks one of three doors."""

    tokenizer = None

    def load(self, model, device):
        import torch

        self.module, self.dtype = torch.nn.Linear(3, 3), torch.float32
        return self

    def validate_record(self, record):
        return None

    def micro_batches(self, records, max_tokens):
        return [list(range(len(records)))]

    def score(self, records, entropy=False, hidden=False):
        import torch

        logprobs = []
        for record in records:
            distribution = self.module(torch.tensor(record.inputs["seen"])).log_softmax(-1)
            logprobs.append(distribution[range(len(distribution)), record.tokens.tolist()])
        return PolicyOutput(torch.cat(logprobs))

    def save(self, folder):
        from safetensors.torch import save_model

        folder.mkdir()
        save_model(self.module, folder / "model.safetensors")
