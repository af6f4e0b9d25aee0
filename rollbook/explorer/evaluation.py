"""Score held-out tasks. Their records are stored with `split = 'eval'`, take no room and never train."""

import asyncio
import logging
from collections.abc import Sequence

from rollbook.buffer.control import reserving
from rollbook.buffer.control.worker import Worker
from rollbook.buffer.writing import Entry
from rollbook.config import Config
from rollbook.data.tasks import Tasks
from rollbook.errors import RollbookError
from rollbook.explorer.rollout import Rollouts
from rollbook.explorer.scoring import metrics_of

log = logging.getLogger(__name__)


async def evaluate(config: Config, worker: Worker, rollouts: Rollouts, sets: Sequence[Tasks], version: int) -> None:
    """The caller must not change the weights meanwhile. The results are stored all at once."""
    worker.doing = f"evaluating version {version} on {sum(map(len, sets))} tasks"
    log.info(worker.doing)
    settings = config.evaluation
    started = [rollouts.start(task, f"{task.id}@{version}", settings.samples, True) for tasks in sets for task in tasks]
    results = await asyncio.gather(*started)
    failures = [failure for result in results for failure in result.failures]
    groups = [result.group for result in results if result.group]
    if failures and not any(result.succeeded for result in results):
        await worker.write(reserving.put_failures, failures)
        raise RollbookError(
            f"No held-out task could be scored. The {failures[0].stage} failed: {failures[0].error}. "
            "The `failures` view has the tracebacks."
        )
    metrics = metrics_of(groups, "eval", settings.pass_reward)
    for name in (each.name for each in settings.sets):
        metrics |= metrics_of([g for g in groups if g.id.startswith(f"{name}:")], f"eval/{name}", settings.pass_reward)
    entries = [Entry(group, evaluation=True) for group in groups]
    await worker.write(reserving.store_evaluation, version, entries, failures, metrics)
    reward = f"{metrics['eval/reward']:.3f}" if "eval/reward" in metrics else "not judged"
    log.info("version %d: held-out reward %s, %.0f%% cut off", version, reward, 100 * metrics["eval/truncated"])
