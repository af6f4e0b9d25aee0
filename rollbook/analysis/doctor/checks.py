"""Checks on what the trainer made of the rollouts.

Checks on rewards and tasks.

Checks on what the policy wrote.
"""

import math
from statistics import fmean

import sqlalchemy as sa

from rollbook.analysis.doctor.context import Finding, RunStats, quarters
from rollbook.buffer import read
from rollbook.buffer.schema import groups
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.utils.rounding import same_reward_sql

SHORT_TOKENS = 32
MIN_TASKS = 4  # fewer may well share an answer

_LIMITS = {"max_prompt_tokens": "model.max_prompt_tokens", "max_model_len": "model.max_model_len"}
_RUNAWAY = "Lower trainer.learning_rate, or set the algorithm's kl_coef."


def cut_offs(patient: RunStats) -> Finding | None:
    found = patient.listing(
        """SELECT group_id, policy_version AS version, stop_reason, use_count * trainable_tokens AS trained_tokens,
        substr(response, 1, 60) AS reply FROM experiences WHERE split = 'train' AND truncate_status IS NOT NULL
        ORDER BY id DESC""",
        lambda row: {
            _LIMITS.get(row["stop_reason"], "model.max_response_tokens"): 1,
            "trained": row["trained_tokens"] > 0,
        },
    )
    share = patient.shares(found.by_version, patient.episodes)
    if share.worst < 0.05:
        return None
    trained = int(found.sums.pop("trained"))
    rising, falling = share.recent >= share.early + 0.2, share.recent <= share.early - 0.2
    trend = " They are rising." if rising else " They are falling." if falling else ""
    masking = " The operator mask_response_truncated keeps their tokens from training." if trained else ""
    return found.finding(
        "cut_offs",
        rising or (share.recent >= 0.5 and not falling),
        f"{found.count:,} episodes were cut off ({share}), and {trained:,} of them trained.{trend}",
        f"Raise {found.sums.most_common(1)[0][0]}, or make long replies cost with explorer.truncated_reward.{masking}",
    )


def repeated_replies(patient: RunStats) -> Finding | None:
    """This goes by the text alone, so it also finds a loop whose replies all claim to have finished."""
    found = patient.listing(
        f"""SELECT group_id, episode_id, min(policy_version) AS version, min(turn) - 2 AS from_turn,
        min(response) AS reply FROM (
        SELECT group_id, episode_id, policy_version, turn, response, lag(response) OVER turns AS last,
        lag(response, 2) OVER turns AS second_last, lag(turn, 2) OVER turns AS since FROM experiences
        WHERE split = 'train' AND prompt_tokens > 0 AND response_tokens BETWEEN 1 AND {SHORT_TOKENS}
        AND group_id IN (SELECT group_id FROM experiences WHERE turn = 2)
        WINDOW turns AS (PARTITION BY group_id, episode_id ORDER BY turn)) AS short
        WHERE response = last AND response = second_last AND since = turn - 2
        GROUP BY group_id, episode_id ORDER BY version DESC, episode_id"""
    )
    share = patient.shares(found.by_version, patient.episodes)
    if share.worst < 0.02:
        return None
    return found.finding(
        "repeated_replies",
        share.worst >= 0.25,
        f"{found.count:,} episodes gave the same short reply three turns in a row ({share}).",
        f"Check that model.max_model_len leaves room to reply, and that the reward does not pay for loops. {_RUNAWAY}",
    )


def collapsed_replies(patient: RunStats) -> Finding | None:
    total = sum(patient.records[version] for version in patient.recent)
    since = min(patient.recent, default=0)
    recent = f"""split = 'train' AND prompt_tokens > 0 AND response_tokens > 0
        AND coalesce(policy_version, 0) >= {since}"""
    commonest = f"""SELECT substr(response, 1, 200), response_tokens FROM experiences WHERE {recent} GROUP BY 1, 2
        HAVING count(*) >= {0.6 * total:.1f} AND count(DISTINCT coalesce(task_id, group_id)) >= {MIN_TASKS}"""
    if not patient.rows(commonest):
        return None
    found = patient.listing(
        f"""SELECT group_id, policy_version AS version, substr(response, 1, 60) AS reply FROM experiences
        WHERE {recent} AND (substr(response, 1, 200), response_tokens) IN ({commonest}) ORDER BY id DESC"""
    )
    return found.finding(
        "collapsed_replies",
        found.count >= 0.8 * total,
        f"{found.count:,} replies since version {since} ({min(1, found.count / total):.0%}) are one and "
        "the same, whatever the task.",
        f"Check that the reward cannot be had with one reply. {_RUNAWAY}",
    )


MIN_GROUPS = 8  # for a correlation

_NO_SPREAD = same_reward_sql("min(reward)", "max(reward)")
_MOMENTS = f"""SELECT group_id, min(version) AS version, avg(tokens * reward) - avg(tokens) * avg(reward) AS covariance,
    avg(tokens * tokens) - avg(tokens) * avg(tokens) AS length_variance,
    avg(reward * reward) - avg(reward) * avg(reward) AS reward_variance FROM (
    SELECT group_id, min(policy_version) AS version, CAST(sum(response_tokens) AS FLOAT) AS tokens,
    max(reward) AS reward FROM experiences WHERE split = 'train' AND reward IS NOT NULL GROUP BY group_id, episode_id
    HAVING count(truncate_status) = 0) AS finished GROUP BY group_id HAVING NOT {_NO_SPREAD}"""


def no_reward_spread(patient: RunStats) -> Finding | None:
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


def reward_tracks_length(patient: RunStats) -> Finding | None:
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


def failing_tasks(patient: RunStats) -> Finding | None:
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


def eval_in_training(patient: RunStats) -> Finding | None:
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
    return any(record.inputs for stored in read.read_stored(db, seqs) for record in stored.generated)


GAP = 0.03  # nats a token; bfloat16 sampling stays below it
OFF_POLICY_GAP = 0.5
STALENESS = 8
LOW_ENTROPY = 0.05


def logprob_gap(patient: RunStats) -> Finding | None:
    """Only a step whose batch came from its own weights should have no gap. A replay's changed steps are not such."""
    found = patient.listing(
        f"""SELECT step, gap, on_policy FROM (
        SELECT step, max(CASE WHEN name = 'train/logprob_gap' THEN value END) AS gap,
        CASE WHEN max(CASE WHEN name <> 'train/logprob_gap' THEN value ELSE 0 END) = 0 THEN 1 ELSE 0 END AS on_policy
        FROM metrics WHERE name IN ('train/logprob_gap', 'train/staleness', 'replay/changed') GROUP BY step) AS steps
        WHERE gap > CASE WHEN on_policy = 1 THEN {GAP} ELSE {OFF_POLICY_GAP} END ORDER BY gap DESC""",
        lambda row: {"on_policy": row["on_policy"], "wide": row["gap"] > (0.1 if row["on_policy"] else 1.0)},
    )
    if not found.count:
        return None
    return found.finding(
        "logprob_gap",
        found.sums["wide"] > 0,
        f"In {found.count:,} steps the trainer's logprobs differ from the sampler's, by up to "
        f"{found.examples[0]['gap']:.2f} a token. In {found.sums['on_policy']:,} of them both had the same weights.",
        "With the same weights, the sides disagree on the model, its inputs or the sampling: compare with "
        "explorer.engine=torch. Otherwise lower sync.max_staleness, buffer.max_uses or trainer.learning_rate.",
    )


def entropy_collapse(patient: RunStats) -> Finding | None:
    series = patient.rows(
        "SELECT value FROM metrics WHERE name = 'rollout/entropy' AND value IS NOT NULL ORDER BY step"
    )
    if not series:
        return None
    early, recent = (fmean(value for (value,) in part) for part in quarters(series))
    fallen, low = recent < early / 5, recent < LOW_ENTROPY
    if not fallen and not low:
        return None
    found = patient.listing(
        f"""SELECT step, value AS entropy FROM metrics WHERE name = 'rollout/entropy'
        AND value < {max(early / 5, LOW_ENTROPY):.6g} ORDER BY step DESC"""
    )
    return found.finding(
        "entropy_collapse",
        fallen and low,
        f"The policy hardly explores in {found.count:,} steps: entropy was {early:.3f} a token in the first quarter of "
        f"the run, and {recent:.3f} in the last.",
        "Lower trainer.learning_rate, or raise explorer.temperature or the algorithm's clip_high or kl_coef.",
    )


def stale_drops(patient: RunStats) -> Finding | None:
    found = patient.listing(
        """SELECT group_id, min(policy_version) AS version FROM experiences WHERE dropped_by = 'stale'
        GROUP BY group_id ORDER BY 2 DESC, 1"""
    )
    share = patient.shares(found.by_version, patient.groups)
    if share.worst < 0.1:
        return None
    return found.finding(
        "stale_drops",
        share.overall >= 0.5,
        f"{found.count:,} groups were too old to train when their turn came ({share}).",
        "Raise sync.max_staleness, or lower explorer.concurrency so that episodes finish sooner.",
    )


def stale_training(patient: RunStats) -> Finding | None:
    found = patient.listing(
        f"""SELECT step, value AS staleness FROM metrics WHERE name = 'train/staleness' AND value > {STALENESS}
        ORDER BY value DESC, step"""
    )
    if not found.count:
        return None
    return found.finding(
        "stale_training",
        False,
        f"{found.count:,} steps trained on records over {STALENESS} versions old, and up to "
        f"{found.examples[0]['staleness']:.0f}.",
        "Lower sync.max_staleness or buffer.max_uses.",
    )


def untrained_tokens(patient: RunStats) -> Finding | None:
    """Until the run has finished, a group that waits may yet train."""
    lost = "use_count = 0" if patient.storage.read(run_state.get, run_state.FINISHED) else "status = 'dropped'"
    found = patient.listing(
        f"""SELECT group_id, CASE WHEN {lost} THEN coalesce(dropped_by, 'never read') ELSE 'masked' END AS reason,
        response_tokens - CASE WHEN {lost} THEN 0 ELSE trainable_tokens END AS tokens FROM experiences
        WHERE split = 'train' AND response_tokens > 0 AND ({lost} OR trainable_tokens < response_tokens)
        ORDER BY id DESC""",
        lambda row: {row["reason"]: row["tokens"]},
    )
    tokens = found.sums.total()
    if (share := tokens / max(1, tokens, patient.tokens.total())) < 0.3:
        return None
    reasons = ", ".join(
        f"{count:,} {reason if reason in ('masked', 'never read') else 'by ' + reason}"
        for reason, count in found.sums.most_common(5)
    )
    return found.finding(
        "untrained_tokens",
        share >= 0.9,
        f"{found.count:,} records hold {tokens:,} generated tokens that never trained ({share:.0%} of all): {reasons}.",
        "Loosen what keeps them out: operators, model.max_response_tokens, buffer.where or sync.max_staleness.",
    )
