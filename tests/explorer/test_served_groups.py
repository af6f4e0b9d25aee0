import asyncio
from contextlib import closing

import pytest

from rollbook.buffer.storages import connect
from rollbook.config import Config
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.explorer.served_calls import EngineGate, EpisodeBackend
from rollbook.explorer.served_groups import Grouper
from rollbook.serving import episodes
from rollbook.serving.access import ServerKey
from rollbook.serving.backend import Call
from tests.serving.clients import ANSWER, END, QUESTION, TOOLS, TWO_CALLS, GatedEngine


def test_the_tool_calls_view_has_a_served_episodes_results(tmp_path):
    sizes = {"explorer": {"group_size": 1}, "trainer": {"groups_per_step": 1}}
    config = Config(run_dir=tmp_path, model={"path": "org/tiny", "max_response_tokens": 400}, **sizes)

    async def serve_one_episode(worker):
        gate, engine = EngineGate(1), GatedEngine([TWO_CALLS + END, ANSWER + END])
        gate.open()
        episode = await EpisodeBackend(config, worker, engine, gate, ServerKey(config.serve)).episode("", {})
        first = await episode.complete(Call(QUESTION, TOOLS))
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": text}
            for call, text in zip(first.tool_calls, ("3", "30"), strict=True)
        ]
        await episode.complete(Call([*QUESTION, first.message, *results], TOOLS))
        await worker.write(episodes.put_reward, first.id, 1)
        assert await Grouper(config, worker, None).close_due()

    with closing(connect(f"sqlite:///{tmp_path}/book.db")) as storage:
        with Worker(storage, "explorer", RunLimits(1, 1), {}) as worker:
            asyncio.run(serve_one_episode(worker))
        with storage.query("SELECT name, result FROM tool_calls ORDER BY position") as (_, rows):
            assert list(map(tuple, rows)) == [("add", "3"), ("add", "30")]


@pytest.mark.parametrize("loop_turns", range(4))
def test_the_grouper_stops_when_it_is_cancelled_just_after_a_reward(tmp_path, loop_turns):
    async def nothing():
        return False

    async def wake_and_cancel():
        grouper = Grouper(Config(run_dir=tmp_path, model={"path": "org/tiny"}), None, None)
        grouper.close_due = nothing
        running = asyncio.create_task(grouper.run(nothing))
        await asyncio.sleep(0.01)
        grouper.wake()
        for _ in range(loop_turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=5)
        assert running.cancelled()

    asyncio.run(wake_and_cancel())
