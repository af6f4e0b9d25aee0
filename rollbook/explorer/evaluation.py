"""Score held-out tasks. Their records are stored with `split = 'eval'`, take no room and never train."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from rollbook.buffer.control import reserving
from rollbook.buffer.control.worker import Worker
from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.buffer.writing import Entry
from rollbook.config import Config
from rollbook.config.task_sets import TaskSet
from rollbook.data.tasks import Tasks
from rollbook.errors import RollbookError
from rollbook.explorer import scoring
from rollbook.explorer.judging import Judge
from rollbook.explorer.relative_rewards import is_relative
from rollbook.explorer.rollout import Played, Rollout, Rollouts
from rollbook.explorer.scoring import SetResults

log = logging.getLogger(__name__)


async def evaluate(
    config: Config,
    worker: Worker,
    rollouts: Rollouts,
    sets: Sequence[Tasks],
    version: int,
    earlier: Mapping[str, float] | None = None,
) -> None:
    """The caller must not change the weights meanwhile. The results are stored all at once.

    `earlier` holds the lowest rewards of earlier evaluations, if those are not in the worker's own buffer.
    """
    worker.doing = f"evaluating version {version} on {sum(map(len, sets))} tasks"
    log.info(worker.doing)
    by_set = await asyncio.gather(*(_run_set(config, rollouts, tasks, version) for tasks in sets))
    results = [_results(set_rollouts) for set_rollouts, _ in by_set]
    failures = [failure for set_results in results for failure in set_results.failures]
    if failures and not any(rollout.succeeded for set_rollouts, _ in by_set for rollout in set_rollouts):
        await worker.write(reserving.put_failures, failures)
        raise RollbookError(
            f"No held-out task could be scored. The {failures[0].stage} failed: {failures[0].error}. "
            "The `failures` view has the tracebacks."
        )
    if not earlier:
        earlier = await asyncio.to_thread(worker.storage.read, lowest_rewards_before, version)
    metrics = _metrics(config, [tasks.settings for tasks in sets], results, earlier)
    if left_out := {judge for _, judges in by_set for judge in judges}:
        metrics["eval/relative_rewards"] = float(len(left_out))
    entries = [Entry(group, evaluation=True) for set_results in results for group in set_results.groups]
    await worker.write(reserving.store_evaluation, version, entries, failures, metrics)
    log.info("version %d: held-out reward %s", version, scoring.describe(metrics))


async def _run_set(config: Config, rollouts: Rollouts, tasks: Tasks, version: int) -> tuple[list[Rollout], list[Judge]]:
    """Return each task's rollout, and the rewards that were left out of them."""
    samples = config.evaluation.samples
    played = await asyncio.gather(*(rollouts.play(task, f"{task.id}@{version}", samples, True) for task in tasks))
    # A batch reward that is named for evaluation, such as maj@k, may well be meant to compare a task's samples.
    is_deliberate = samples > 1 and (tasks.settings.reward is not None or config.evaluation.reward is not None)
    left_out = [] if is_deliberate else await _relative_rewards(rollouts.judges.of(played[0].task), played)
    return await asyncio.gather(*(rollouts.finish(group, left_out) for group in played)), left_out


async def _relative_rewards(judges: Sequence[Judge], played: Sequence[Played]) -> list[Judge]:
    finished = [(group.task, episode) for group in played for episode in group.episodes if episode.wants_judging]
    for judge in judges:
        if judge.batch and not judge.relative and await is_relative(judge, finished):
            judge.relative = True
            log.warning(
                "The reward %s ranks the responses within a group, so its mean says nothing about the model. "
                "Evaluation leaves it out. evaluation.reward can name another reward for held-out tasks.",
                judge.name,
            )
    return [judge for judge in judges if judge.relative]


def _results(rollouts: Sequence[Rollout]) -> SetResults:
    groups = [rollout.group for rollout in rollouts if rollout.group]
    return SetResults(groups, [failure for rollout in rollouts for failure in rollout.failures])


def _metrics(
    config: Config, sets: Sequence[TaskSet], results: Sequence[SetResults], earlier: Mapping[str, float]
) -> dict[str, float]:
    """The lowest reward carries over from earlier evaluations, and between sets that are scored alike.

    Otherwise a model that is truncated wherever it used to get -1 would be counted 0 there.
    """
    prefixes = [f"eval/{settings.name}" if config.evaluation.sets else "eval" for settings in sets]
    scorers = [config.evaluator().for_set(settings) for settings in sets]
    seen = [
        min(set_results.lowest_reward(), earlier.get(f"{prefix}/lowest_reward", 0.0))
        for prefix, set_results in zip(prefixes, results, strict=True)
    ]
    lowest = [min(low for other, low in zip(scorers, seen, strict=True) if other == scorer) for scorer in scorers]
    pairs, pass_reward = list(zip(results, lowest, strict=True)), config.evaluation.pass_reward
    metrics = scoring.pooled_metrics(pairs, "eval", pass_reward)
    if config.evaluation.sets:
        for prefix, pair in zip(prefixes, pairs, strict=True):
            metrics |= scoring.pooled_metrics([pair], prefix, pass_reward)
    return metrics


def lowest_rewards_before(db: Database, version: int) -> dict[str, float]:
    """The least value of each `lowest_reward` metric in the evaluations of earlier versions."""
    name, step, value = measurements.c.name, measurements.c.step, measurements.c.value
    query = sa.select(name, sa.func.min(value)).where(name.like("eval%/lowest_reward"), step < version).group_by(name)
    return {row[0]: row[1] for row in db.execute(query)}
