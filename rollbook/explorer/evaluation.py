"""Score held-out tasks. Their records are stored with `split = 'eval'`, take no room and never train."""

import asyncio
import logging
from collections.abc import Sequence

from rollbook.buffer.control import reserving
from rollbook.buffer.control.worker import Worker
from rollbook.buffer.tally import means, tally_of
from rollbook.buffer.writing import Entry
from rollbook.config import Config
from rollbook.errors import RollbookError
from rollbook.experience import episodes
from rollbook.explorer.rollout import Rollouts
from rollbook.task import Task

log = logging.getLogger(__name__)


def is_due(config: Config, version: int, evaluated: int | None, final: bool) -> bool:
    if config.tasks.eval_path is None or (evaluated is not None and evaluated >= version):
        return False
    every = config.evaluation.every
    return version == 0 or final or (every is not None and version // every > (evaluated or 0) // every)


async def evaluate(config: Config, worker: Worker, rollouts: Rollouts, tasks: Sequence[Task], version: int) -> None:
    """The caller must not change the weights meanwhile. The results are stored all at once."""
    worker.doing = f"evaluating version {version} on {len(tasks)} tasks"
    log.info(worker.doing)
    settings = config.evaluation
    temperature = config.explorer.temperature if settings.temperature is None else settings.temperature
    started = [rollouts.start(task, f"{task.id}@{version}", settings.samples, temperature, True) for task in tasks]
    results = await asyncio.gather(*started)
    failures = [failure for result in results for failure in result.failures]
    groups = [result.group for result in results if result.group]
    total = tally_of([[g.experiences[p] for p in positions] for g in groups for positions in episodes(g.experiences)])
    if failures and not any(result.succeeded for result in results):
        await worker.write(reserving.put_failures, failures)
        raise RollbookError(
            f"No held-out task could be scored. The {failures[0].stage} failed: {failures[0].error}. "
            "The `failures` view has the tracebacks."
        )
    metrics = means(total, "eval") | {"eval/judged": float(total["judged"])}
    entries = [Entry(group, evaluation=True) for group in groups]
    await worker.write(reserving.store_evaluation, version, entries, failures, metrics)
    reward = f"{metrics['eval/reward']:.3f}" if total["judged"] else "not judged"
    log.info("version %d: held-out reward %s, %.0f%% cut off", version, reward, 100 * metrics["eval/truncated"])
