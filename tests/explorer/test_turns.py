"""Training and evaluation episodes take turns on one engine."""

import asyncio

import pytest

from rollbook.engines.base import Request
from rollbook.engines.torch.engine import TorchEngine
from rollbook.explorer.turns import EpisodeEngine, Turns, within_time_limit
from rollbook.policy.state_dict import write_tensors
from rollbook.sync.weights import WeightsRef
from tests.explorer import stage


def request(seed, max_tokens=20):
    return Request(tokens=[5, 6, 7], max_tokens=max_tokens, seed=seed)


def test_no_call_runs_under_the_weights_of_the_other_kind(monkeypatch, tmp_path):
    monkeypatch.setattr("rollbook.explorer.turns.MIN_TURN_SECONDS", 0.0)
    versions = {"training": 7, "evaluation": 3}
    switches, policy = [], stage.policy()
    files = {str(tmp_path / "weights"): write_tensors(policy.module.state_dict(), tmp_path / "weights")}

    async def run():
        engine, turns = TorchEngine(policy), Turns()
        turns.admitted.clear()

        async def take_turns():
            async def load():
                await engine.load(WeightsRef(versions[switches[-1]], files))
                return True

            while True:
                switches.append(await turns.next_waiting())
                await turns.switch(switches[-1], load)

        async def episode(number):
            view, sampled = EpisodeEngine(engine, turns, evaluating=number % 2 == 1), set()
            for turn in range(8):
                sampled.update((await view.generate(request(turn, 1 + number))).versions)
            return sampled

        async with asyncio.TaskGroup() as task_group:
            switching = task_group.create_task(take_turns())
            assert await asyncio.gather(*map(episode, range(8))) == [{7}, {3}] * 4
            switching.cancel()

    asyncio.run(run())
    assert len(switches) >= 2


def test_a_call_that_waits_for_its_turn_can_be_aborted_and_does_not_time_out():
    async def run():
        turns = Turns()
        turns.close("evaluation")
        view = EpisodeEngine(TorchEngine(stage.policy()), turns, evaluating=True)
        asyncio.get_running_loop().call_later(0.6, view.abort, waiting := request(0))
        generation = await within_time_limit(view.generate(waiting), 0.3, view.seconds_waited)
        assert (generation.finish_reason, generation.tokens) == ("abort", [])
        with pytest.raises(TimeoutError, match=r"no result after 0\.05 s"):
            await within_time_limit(asyncio.sleep(5), 0.05, lambda: 0.0)

    asyncio.run(run())
