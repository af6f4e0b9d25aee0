"""An engine's own error ends the explorer, and is never stored as a workflow's failure."""

import asyncio

import numpy as np
import pytest
import torch

from rollbook import Task
from rollbook.config import Config
from rollbook.engines.game import GameEngine
from rollbook.engines.torch.engine import TorchEngine
from rollbook.errors import EngineLost
from rollbook.explorer.engine_manager import watchdog
from rollbook.explorer.rollout import RolloutRunner
from rollbook.policy.game import GamePolicy
from tests.explorer import stage

HERE = __name__


async def catches_everything(task, chat):
    try:
        await chat.send(task.prompt)
    except BaseException:
        return 0.0
    return 1.0


async def one_move(task, table):
    seat = table.seat(0)
    await seat.decide(np.array(task.row["observation"]), np.array(task.row["legal"]))
    seat.finish(1.0)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


def roll(engine, workflow, task):
    explorer = {"workflow": workflow, "reward": "tests.plugins:constant"}
    config = Config(run_dir="unused", model={"path": "unused"}, explorer=explorer)

    async def run():
        async with watchdog(engine, config):
            return await RolloutRunner(config, engine).start(task, "g", 2)

    return asyncio.run(run())


class Failing(TorchEngine):
    """An engine that passes its errors to its callers."""

    requests = 0

    async def generate(self, request):
        self.requests += 1
        run_out_of_memory()


def game_policy():
    return GamePolicy({"name": "mlp", "observations": 2, "actions": 2}, None, torch.device("cpu"))


@pytest.mark.parametrize("workflow", ["single_turn", f"{HERE}:catches_everything"])
def test_an_engines_error_is_neither_retried_nor_left_to_the_workflow(workflow):
    engine = Failing(stage.policy())
    with pytest.raises(EngineLost, match="OutOfMemoryError: out of memory"):
        roll(engine, workflow, Task(prompt="Well?"))
    assert engine.requests <= 2


def test_a_game_networks_error_is_the_engines():
    policy = game_policy()
    policy.module.register_forward_hook(run_out_of_memory)
    with pytest.raises(EngineLost, match="out of memory"):
        roll(GameEngine(policy), f"{HERE}:one_move", Task(row={"observation": [0, 1], "legal": [1, 1]}))


@pytest.mark.parametrize(
    ("observation", "legal", "cause"), [([0, 1], [0, 0], "no action is legal"), ([0, np.nan], [1, 1], "finite numbers")]
)
def test_an_invalid_request_is_still_the_workflows_failure(observation, legal, cause):
    task = Task(row={"observation": observation, "legal": legal})
    failures = roll(GameEngine(game_policy()), f"{HERE}:one_move", task).failures
    assert [(failure.stage, cause in failure.error) for failure in failures] == [("workflow", True)] * 2


def test_a_language_models_error_is_the_engines():
    policy = stage.policy()
    engine = TorchEngine(policy)
    engine._runner._noise = run_out_of_memory
    with pytest.raises(EngineLost, match="out of memory"):
        roll(engine, f"{HERE}:catches_everything", Task(prompt="Well?"))
