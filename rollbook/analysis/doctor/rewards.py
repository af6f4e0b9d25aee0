"""Checks on rewards and tasks."""

import math

import sqlalchemy as sa

from rollbook.analysis.doctor.patient import Finding, Patient
from rollbook.buffer import browsing
from rollbook.buffer.schema import groups
from rollbook.buffer.storages.database import Database
from rollbook.rounding import same_reward_sql

MIN_GROUPS = 8  # for a correlation

_NO_SPREAD = same_reward_sql("min(reward)", "max(reward)")
_MOMENTS = f"""SELECT group_id, min(version) AS version, avg(tokens * reward) - avg(tokens) * avg(reward) AS covariance,
    avg(tokens * tokens) - avg(tokens) * avg(tokens) AS length_variance,
    avg(reward * reward) - avg(reward) * avg(reward) AS reward_variance FROM (
    SELECT group_id, min(policy_version) AS version, CAST(sum(response_tokens) AS FLOAT) AS tokens,
    max(reward) AS reward FROM experiences WHERE split = 'train' AND reward IS NOT NULL GROUP BY group_id, episode_id
    HAVING count(truncate_status) = 0) AS finished GROUP BY group_id HAVING NOT {_NO_SPREAD}"""


def no_reward_spread(patient: Patient) -> Finding | None:
    found = patient.listing(
        f"""SELECT group_id, min(policy_version) AS version, min(reward) AS reward FROM experiences
        WHERE split = 'train' GROUP BY group_id HAVING {_NO_SPREAD} AND min(episode_id) < max(episode_id)
        ORDER BY max(id) DESC"""
    )
    share = patient.shares(found.by_version, patient.groups)
    if share.worst < 0.5:
        return None
    return found.finding(
        "no_reward_spread",
        share.overall >= 0.9,
        f"{found.count:,} groups have one reward for all their judged episodes, so nothing to compare ({share}).",
        "The tasks are too hard or too easy, or the reward is broken. Raise explorer.group_size or "
        "explorer.temperature; the operator drop_equal_rewards gives these groups' room to others.",
    )


def reward_tracks_length(patient: Patient) -> Finding | None:
    """Within groups, which is what a baseline leaves, and without cut-offs, which are long and score low by rule."""
    moments = ("covariance", "length_variance", "reward_variance")
    every = patient.listing(_MOMENTS, lambda row: {name: row[name] for name in moments})
    covariance, of_length, of_reward = (every.sums[name] for name in moments)
    if every.count < MIN_GROUPS or min(of_length, of_reward) <= 1e-12:
        return None
    if abs(correlation := covariance / math.sqrt(of_length * of_reward)) < 0.6:
        return None
    found = patient.listing(
        f"""SELECT group_id, version, covariance / nullif(length_variance, 0) AS reward_per_token FROM ({_MOMENTS})
        AS moments WHERE length_variance > 0 AND covariance {">" if correlation > 0 else "<"} 0
        ORDER BY abs(covariance) DESC, group_id"""
    )
    return found.finding(
        "reward_tracks_length",
        abs(correlation) >= 0.85,
        f"In {found.count:,} of {every.count:,} groups with a spread, {'longer' if correlation > 0 else 'shorter'} "
        f"episodes score higher. Within groups, reward and length correlate at {correlation:+.2f}.",
        "Check that explorer.reward, or a DPO dataset, pays for what you want. The operator length_penalty "
        "adds or, lowered, takes away a pull toward short replies.",
    )


def failing_tasks(patient: Patient) -> Finding | None:
    found = patient.listing(
        """SELECT task_id, count(*) AS episodes, min(group_id) AS group_id, substr(min(error), 1, 120) AS error FROM (
        SELECT task_id, group_id, error FROM failures UNION ALL
        SELECT task_id, group_id, coalesce(stop_reason, finish_reason) FROM experiences e
        WHERE finish_reason IN ('error', 'abort')
        AND NOT EXISTS (SELECT 1 FROM failures f WHERE f.episode_id = e.episode_id)) AS failed
        GROUP BY task_id ORDER BY 2 DESC, 1""",
        lambda row: {"episodes": row["episodes"]},
    )
    if not (failed := found.sums["episodes"]):
        return None
    share = failed / max(failed, patient.episodes.total())
    return found.finding(
        "failing_tasks",
        share >= 0.1,
        f"{found.count:,} tasks had {failed:,} episodes fail or be aborted ({share:.0%} of all).",
        "The `failures` view has the tracebacks. For time-outs and passing faults, raise explorer.timeout, "
        "explorer.reward_timeout or explorer.retries.",
    )


def eval_in_training(patient: Patient) -> Finding | None:
    """A prompt that several held-out tasks share is an instruction, such as an environment's, and not the task."""
    telling = """SELECT prompt FROM experiences WHERE split = 'eval' AND turn = 0 AND prompt <> ''
        GROUP BY prompt HAVING count(DISTINCT coalesce(task_id, group_id)) = 1"""
    [(held_out,)] = patient.rows(f"SELECT count(*) FROM ({telling}) AS telling")
    if not held_out:
        return None
    found = patient.listing(
        f"""SELECT substr(prompt, 1, 60) AS prompt, min(task_id) AS task_id, min(group_id) AS group_id
        FROM experiences WHERE split <> 'eval' AND turn = 0 AND prompt IN ({telling})
        GROUP BY experiences.prompt ORDER BY 3"""
    )
    if not found.count:
        return None
    unsure = patient.storage.read(_has_inputs, found.examples[0]["group_id"])
    return found.finding(
        "eval_in_training",
        found.count >= 0.01 * held_out and not unsure,
        f"{found.count:,} of {held_out:,} held-out prompts also occur in training, which flatters their score."
        + (" Only their text was compared, and not their images or other inputs." if unsure else ""),
        "Take these tasks out of tasks.path or tasks.eval_path.",
    )


def _has_inputs(db: Database, group_id: str) -> bool:
    seqs = list(db.execute(sa.select(groups.c.seq).where(groups.c.id == group_id)).scalars())
    return any(record.inputs for stored in browsing.read(db, seqs) for record in stored.generated)
