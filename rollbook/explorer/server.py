"""The explorer of `rollbook serve`: answer agents with the trainer's newest weights, for as long as it runs."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack

from rollbook.config import Config
from rollbook.coordinator import run_state, workers
from rollbook.coordinator.workers import Worker
from rollbook.data.dataset import TaskDataset
from rollbook.data.sft import tokenize_messages
from rollbook.errors import RollbookError
from rollbook.explorer.engine_manager import EngineManager, manage_engine
from rollbook.explorer.evaluator import Evaluator
from rollbook.explorer.rollout import RolloutRunner
from rollbook.explorer.served_calls import EngineGate, EpisodeBackend
from rollbook.explorer.served_groups import Grouper
from rollbook.explorer.turns import EpisodeEngine
from rollbook.serving.access import ServerKey
from rollbook.serving.app import create_app
from rollbook.serving.episode_routes import episode_router
from rollbook.serving.servable import check_servable, open_listener
from rollbook.serving.server import listening
from rollbook.sync.colocation import ExplorerGpuLock

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


async def serve(config: Config, worker: Worker, eval_sets: Sequence[TaskDataset]) -> None:
    """Serve until this is cancelled. The end of training does not end it."""
    check_servable(config)
    server_key = ServerKey(config.serve)
    _refuse_other_explorers(worker)
    async with manage_engine(config, worker) as engine_manager, AsyncExitStack() as stack:
        engine = EpisodeEngine(engine_manager.engine, engine_manager.turns, evaluating=False)
        runner = RolloutRunner(config, engine_manager.engine, engine_manager.wake, engine_manager.turns)
        evaluator = stack.enter_context(Evaluator(config, worker, runner, eval_sets, engine_manager))
        gate = EngineGate(config.explorer.concurrency)
        tokenize = functools.partial(tokenize_messages, engine.tokenizer, max_tokens=engine.max_model_len)
        grouper = Grouper(config, worker, tokenize)
        app = create_app(EpisodeBackend(config, worker, engine, gate, server_key))
        app.include_router(episode_router(worker, server_key, config.serve.episode_timeout, grouper.wake))
        host, port = config.serve.host, await stack.enter_async_context(listening(app, open_listener(config)))
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Serving at %s for Anthropic's clients, and at %s/v1 for OpenAI's.", url, url)

        async def notify_trainer() -> None:
            if plan := await asyncio.to_thread(worker.storage.read, run_state.get, run_state.PLAN):
                await engine_manager.notify_trainer(plan["trainer"], True)

        try:
            async with asyncio.TaskGroup() as task_group:
                task_group.create_task(grouper.run(notify_trainer))
                task_group.create_task(_follow_trainer(config, worker, engine_manager, evaluator, gate, url))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def _follow_trainer(
    config: Config, worker: Worker, engine_manager: EngineManager, evaluator: Evaluator, gate: EngineGate, url: str
) -> None:
    """Load new weights, evaluate them when due, and lend the GPU to a colocated trainer. Calls wait at the gate."""
    gpu_lock = ExplorerGpuLock(config)
    keys = run_state.PUBLISHED, run_state.FINISHED, run_state.HALTED
    while not gate.failure:
        if is_requested := gpu_lock.is_requested():
            gate.close()
            if not gate.running:
                await engine_manager.release_gpu()
                worker.status = "waiting for the trainer to give up the GPU"
                await engine_manager.wake()
                is_requested = False
        published, finished, halted = await asyncio.to_thread(worker.storage.read, run_state.get_many, *keys)
        if halted:
            raise RollbookError(halted)
        if not await evaluator.sync_weights(published, is_finished=bool(finished)):
            gate.close()  # The engine may lack the trainer's weights until the next try.
            continue
        if not is_requested:
            gate.open()
        worker.status = f"serving version {engine_manager.version} at {url}"
        await engine_manager.wait_unless_new_weights(asyncio.sleep(POLL_SECONDS))
    raise gate.failure


def _refuse_other_explorers(worker: Worker) -> None:
    """Two servers would each keep a copy of an episode in memory, and give its calls the same turns."""
    for other in worker.storage.write(workers.remove_dead):
        if other.role == "explorer" and other.id != worker.id:
            raise RollbookError(
                f"This run already has an explorer: process {other.pid} on {other.host.split()[0]}. Stop it first."
            )
