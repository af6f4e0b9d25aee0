"""The data of the viewer's pages about tasks: one task's row, history and responses, and how hard the tasks are."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

import sqlalchemy as sa

from rollbook.analysis.drop_reasons import explain_drop
from rollbook.analysis.show import read_failures
from rollbook.analysis.viewer.group_detail import split_thinking
from rollbook.analysis.viewer.group_summaries import EPISODE, records_of, summaries
from rollbook.buffer.schema import Row, in_list, records, task_draws, task_failures, task_rows
from rollbook.buffer.storages.database import Database
from rollbook.data.dataset import column_value
from rollbook.utils.rounding import at_least
from rollbook.utils.text import sanitize_text

PAGE_GROUPS = 10
EPISODES_PER_GROUP = 16
RECENT_DRAWS = 10_000
PERIODS = 40
MAX_BINS = 16
LISTED_TASKS = 20
LISTED_COHORTS = 100


def describe_task(db: Database, task_id: str) -> Row:
    """Return a task's rows (one for each split that has the id), its finished visits, and its failures."""
    task_id = sanitize_text(task_id)
    visits = sa.select(*task_draws.c["policy_version", "mean_reward"]).where(task_draws.c.task_id == task_id)
    visits = visits.where(task_draws.c.mean_reward.is_not(None)).order_by(task_draws.c.number)
    return {
        "rows": list(map(dict, db.execute(sa.select(task_rows).where(task_rows.c.id == task_id)).mappings())),
        "history": list(map(dict, db.execute(visits).mappings())),
        "failures": read_failures(db, task_failures.c.task_id == task_id),
    }


def groups_with_episodes(db: Database, group_pks: list[int], task_id: str) -> list[Row]:
    """Return these groups, each with the task's first episodes in it, and the whole of their last responses."""
    columns = records.c["id", "reward", "finish_reason", "stop_reason", "truncate_status", "dropped_by"]
    query = sa.select(EPISODE.label("episode"), *columns, records.c.response_tokens)
    query = query.where(records.c.task_id == sanitize_text(task_id)).order_by(records.c.turn, records.c.id)
    texts = sa.select(*records.c["id", "prompt", "response", "info"])
    groups = summaries(db, group_pks)
    for group in groups:
        turns_by_episode = defaultdict(list)
        for row in db.execute(query.where(records_of(group["group_seq"]))).mappings():
            turns_by_episode[row["episode"]].append(dict(row))
        episodes = list(turns_by_episode.values())[:EPISODES_PER_GROUP]
        last_ids = [turns[-1]["id"] for turns in episodes]
        last_turns = {row.id: row for row in db.execute(texts.where(in_list(records.c.id)), {"seqs": last_ids})}
        group["prompt"] = db.execute(
            sa.select(records.c.prompt).where(records_of(group["group_seq"])).order_by(records.c.id).limit(1)
        ).scalar()
        group["shown"] = []
        for turns in episodes:
            last_turn = last_turns[turns[-1]["id"]]
            thinking, answer = split_thinking(last_turn.response, json.loads(last_turn.info))
            group["shown"].append(
                _describe_episode(turns, group["dropped_by"]) | {"thinking": thinking, "answer": answer}
            )
    return groups


def _describe_episode(turns: Sequence[Row], group_dropped_by: str | None) -> Row:
    rewards = [turn["reward"] for turn in turns if turn["reward"] is not None]
    reasons = [reason for turn in turns if (reason := turn["dropped_by"] or group_dropped_by)]
    dropped_by = reasons[0] if reasons else None
    return turns[-1] | {
        "turns": len(turns),
        "reward": rewards[-1] if rewards else None,
        "dropped_turns": len(reasons),
        "dropped_by": dropped_by,
        "drop_explanation": explain_drop(dropped_by),
    }


def difficulty(db: Database, pass_reward: float, cohort_column: str | None) -> Row:
    """Describe the recent draws by pass rate, which is the share of a visit's episodes that reach `pass_reward`."""
    last_number = db.execute(sa.select(sa.func.max(task_draws.c.number))).scalar() or 0
    query = sa.select(*task_draws.c["task_id", "cohort", "policy_version", "rewards"]).order_by(task_draws.c.number)
    visits = []
    for draw in db.execute(query.where(task_draws.c.number > last_number - RECENT_DRAWS)).mappings():
        if rewards := json.loads(draw["rewards"] or "[]"):
            passes = sum(reward is not None and at_least(reward, pass_reward) for reward in rewards)
            visits.append({**draw, "pass_rate": passes / len(rewards), "episodes": len(rewards)})
    tasks = sorted(_pass_rates(visits, "task_id"), key=lambda task: (task["pass_rate"], -task["visits"]))
    # With bins narrower than one episode's share, the histogram would have gaps that mean nothing.
    last_bin = min(MAX_BINS, max((visit["episodes"] for visit in visits), default=1))
    tasks_by_bin = Counter(round(last_bin * task["pass_rate"]) for task in tasks)
    cohorts = _pass_rates([visit for visit in visits if visit["cohort"] is not None], "cohort")
    listed_cohorts = sorted(cohorts, key=lambda cohort: -cohort["visits"])[:LISTED_COHORTS]
    member_ids = {visit["cohort"]: visit["task_id"] for visit in visits}
    for cohort in listed_cohorts:
        cohort["name"] = _cohort_name(db, member_ids[cohort["name"]], cohort_column)
    return {
        "pass_reward": pass_reward,
        "visits": len(visits),
        "is_whole_run": last_number < RECENT_DRAWS,
        "tasks": len(tasks),
        "histogram": [tasks_by_bin[number] for number in range(last_bin + 1)],
        "periods": _outcomes_by_period(visits),
        "cohorts": listed_cohorts,
        "cohort_count": len(cohorts),
        "hardest": tasks[:LISTED_TASKS],
    }


def _cohort_name(db: Database, member_id: str, column: str | None) -> str:
    """A cohort is stored as a hash, so it is named after the value that one of its tasks has in the column."""
    task = db.execute(sa.select(*task_rows.c["source", "data"]).where(task_rows.c.id == member_id)).first()
    if task and column and (value := column_value(json.loads(task.data), column)) is not None:
        return f"{task.source}: {column} = {value}"
    return f"that of task {member_id}"


def _pass_rates(visits: Sequence[Row], key: str) -> list[Row]:
    rates = defaultdict(list)
    for visit in visits:
        rates[visit[key]].append(visit["pass_rate"])
    return [
        {"name": name, "visits": len(values), "pass_rate": fmean(values), "latest": values[-1]}
        for name, values in rates.items()
    ]


def _outcomes_by_period(visits: Sequence[Row]) -> list[Row]:
    """Count the visits in which no episode passed, some did or all did, over ranges of policy versions."""
    versions = [visit["policy_version"] or 0 for visit in visits]
    stride = (max(versions, default=0) - min(versions, default=0)) // PERIODS + 1
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for version, visit in zip(versions, visits, strict=True):
        counts[version // stride * stride][{0: "none", 1: "all"}.get(visit["pass_rate"], "some")] += 1
    return [{"version": version, **outcomes} for version, outcomes in sorted(counts.items())]
