"""Builds synthetic runs, through the same transactions that the explorer and the trainer use."""

import asyncio
import hashlib
from contextlib import closing

import numpy as np

from rollbook import Experience, Group
from rollbook.buffer import leases, read
from rollbook.buffer import write as writing
from rollbook.buffer.storages import connect
from rollbook.coordinator import rollout_scheduler, run_state
from rollbook.launcher import run_dir
from rollbook.operators.pipeline import Pipeline
from rollbook.trainer.algorithms.grpo import GRPO
from tests.records import record

MARKUP = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'
HOSTILE = f"=1+1 {MARKUP} \x1b[2J\nepisode forged: reward 9"


def store(url, groups, operators=(), truncated_reward=None, evaluation=False):
    pipeline = Pipeline(operators, truncated_reward, True, 10)
    results = [None if evaluation else asyncio.run(pipeline.apply(group)) for group in groups]
    entries = [writing.GroupInsert(*pair, evaluation) for pair in zip(groups, results, strict=True)]
    with closing(connect(url)) as storage:
        return storage.write(writing.put, entries)


def train(url, step, group_pks, metrics=None, max_uses=1):
    with closing(connect(url)) as storage:
        loaded = storage.read(read.load_groups, group_pks)
        advantages = [advantage for group in loaded.groups for advantage in GRPO().advantages(group)]
        storage.write(leases.hold, group_pks, "story", 60)
        storage.write(leases.ack, leases.Ack("story", group_pks, loaded.record_ids, max_uses, step, advantages))
        storage.write(run_state.put_metrics, step, metrics or {})


def write(url, transaction, *arguments):
    with closing(connect(url)) as storage:
        return storage.write(transaction, *arguments)


def fail(url, group_id, task_id):
    """Store the failure of an episode that has no record."""
    traceback = "File my_workflow.py, line 3"
    failure = rollout_scheduler.EpisodeFailure(f"{group_id}/0", group_id, task_id, "workflow", 3, "KeyError", traceback)
    write(url, rollout_scheduler.put_failures, [failure])


def evaluate(url, step, rewards, prompts=None):
    """Store an evaluation with one episode for each task. A reward of None stands for a truncated episode."""
    groups = []
    for row, reward in enumerate(rewards):
        texts = {"prompt": prompts[row] if prompts else f"question {row}", "response": f"worth {reward}"}
        ending = "length" if reward is None else "stop"
        episode = record(task_id=f"eval:{row}", policy_version=step, reward=reward, finish_reason=ending, **texts)
        groups.append(Group(id=f"eval:{row}@{step}", experiences=[episode]))
    store(url, groups, evaluation=True)


def query(run, sql):
    with run_dir.open_readonly(str(run)) as storage, storage.query(sql) as (columns, rows):
        return [dict(zip(columns, row, strict=True)) for row in rows]


def fingerprint(folder):
    """Return the hash of every file except SQLite's -shm and -wal files, which any reader may touch."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(("-shm", "-wal")))
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}


def agent_group():
    """Return three episodes: one of two turns with an image, a video and a tool call, one truncated, and one wrong."""
    image = np.tile(np.arange(0, 240, 10, dtype=np.uint8)[None, :, None], (16, 1, 3))
    inputs = {"image/0": image, "video/1": np.stack([image, image // 2, image // 4]), "fps/1": np.array(2.0)}
    shared = {"task_id": "look", "policy_version": 0, "prompt": "What is shown?", "inputs": inputs}
    call = {"name": "zoom", "arguments": {"by": 2}, "result": MARKUP}
    first = record(episode_id="agent/0", response="zoom(2)", stop_reason="eos", info={"tool_calls": [call]}, **shared)
    second = record(
        (5, 6, 7, 8, 9, 4),
        (10, 11, 12),
        **shared | {"prompt": MARKUP, "episode_id": "agent/0", "turn": 1, "response": HOSTILE},
        info={"rewards": {"right": 1.0}},
    )
    truncated = record(
        episode_id="agent/1", response="and", finish_reason="length", stop_reason="max_model_len", **shared
    )
    wrong = record(episode_id="agent/2", response="nothing", reward=0.0, **shared)
    return Group(id="agent", experiences=[first, second, truncated, wrong], priority=2.5)


def uneven_group():
    """Return a win of one turn, and a loss of nine whose last response thinks at length."""
    shared = {"task_id": "maze", "policy_version": 0, "prompt": "Find the way. " * 30 + "Où est l'ÉCOLE?"}
    win = record(episode_id="maze/0", response="out", **shared)
    responses = [*["left"] * 8, "<think>maybe north</think>" + "wander " * 200 + "final answer"]
    loss = [
        record(episode_id="maze/1", turn=n, reward=0.0, response=text, **shared) for n, text in enumerate(responses)
    ]
    return Group(id="maze:0", experiences=[win, *loss])


def doors_group():
    """Return a group from a policy that is not a language model."""
    seat = {"action_mask": [True, True], "logprobs": [-0.1, -2.0], "finish_reason": "stop", "task_id": "deal"}
    seen = {"seen": np.eye(3, dtype=np.float32)[:2]}
    return Group(id="doors", experiences=[Experience(tokens=[n, 2], reward=n, inputs=seen, **seat) for n in (0, 1)])
