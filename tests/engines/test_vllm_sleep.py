"""The order of sleep and weight loads, with a backend whose load takes as long as the test wants."""

import asyncio

from rollbook.engines.base import Request
from rollbook.engines.vllm.engine import StreamChunk, VllmEngine
from tests.engines.rig import config_for, save_model


class SlowLoader:
    def __init__(self):
        self.has_weights, self.is_loading, self.may_finish = True, asyncio.Event(), asyncio.Event()

    async def call_workers(self, method):
        return [True]

    async def update(self, weights):
        self.has_weights = True
        self.is_loading.set()
        await self.may_finish.wait()
        return [{}]

    async def sleep(self, level):
        self.has_weights = level == 1

    async def stream(self, tokens, images, sampling):
        yield StreamChunk([7], [-1.0 if self.has_weights else -99.0], None)

    async def open(self, init_info): ...

    async def check(self): ...

    async def wake(self): ...


def test_an_engine_that_sleeps_during_a_reload_does_not_sample_from_discarded_weights(tmp_path):
    def request():
        return Request(tokens=[5, 6], max_tokens=1, seed=0)

    async def run():
        backend = SlowLoader()
        engine = VllmEngine(config_for(save_model(tmp_path), "vllm"), lambda _: [backend])
        await engine.open()
        await engine.sleep()
        await engine.wake()
        abandoned = asyncio.create_task(engine.generate(request()))
        await backend.is_loading.wait()
        abandoned.cancel()
        asyncio.get_running_loop().call_later(0.01, backend.may_finish.set)
        await engine.sleep()
        await backend.may_finish.wait()
        await engine.wake()
        return await engine.generate(request())

    assert list(asyncio.run(run()).logprobs) == [-1.0]
