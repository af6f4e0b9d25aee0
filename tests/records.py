"""Helpers that make records and groups for tests."""

from rollbook import Experience, Group
from rollbook.config.schema import TaskSet
from rollbook.data.dataset import TaskDataset


def record(prompt_tokens=(5, 6, 7), response_tokens=(8, 9), **fields):
    before, after = len(prompt_tokens), len(response_tokens)
    defaults = {
        "tokens": [*prompt_tokens, *response_tokens],
        "action_mask": [False] * before + [True] * after,
        "logprobs": [0.0] * before + [-0.5] * after,
        "finish_reason": "stop",
        "reward": 1.0,
    }
    return Experience(**defaults | fields)


def group(name, rewards=(0.0, 1.0), priority=0.0, **fields):
    return Group(id=str(name), experiences=[record(reward=reward, **fields) for reward in rewards], priority=priority)


def ids(lease):
    return [leased.id for leased in lease.groups]


def read_tasks(path, workflow="single_turn", purpose="rollouts", **keys):
    return TaskDataset(TaskSet(name="train", path=path, **keys), purpose, workflow)


def column(source, sql):
    return [next(iter(row.values())) for row in source.query(sql)]
