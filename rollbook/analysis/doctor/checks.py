"""The doctor's checks. Each returns a finding, or None if the run does not have its problem."""

import math
from statistics import fmean

import sqlalchemy as sa

from rollbook.analysis.doctor.context import IS_ROLLOUT, Finding, RunStats, first_and_last_quarter
from rollbook.buffer import read
from rollbook.buffer.schema import groups
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.utils.rounding import same_reward_sql

SHORT_RESPONSE_TOKENS = 32
MIN_COLLAPSED_TASKS = 4  # Fewer tasks may well have the same answer.
MIN_CORRELATION_GROUPS = 8
ON_POLICY_GAP = 0.03  # In nats per token. Sampling in bfloat16 stays below it.
OFF_POLICY_GAP = 0.5
HIGH_STALENESS = 8
LOW_ENTROPY = 0.05
MIN_BROKEN_CALLS = 10

_LIMIT_SETTINGS = {"max_prompt_tokens": "model.max_prompt_tokens", "max_model_len": "model.max_model_len"}
_DIVERGENCE_ADVICE = "Lower trainer.learning_rate, or set the algorithm's kl_coef."
# Release 0.1.0 stored a call's error only as its result.
_FAILED_CALLS = """SELECT group_id, turn, name, coalesce(error, result) AS error FROM tool_calls
    WHERE (error IS NOT NULL OR (seconds IS NULL AND substr(result, 1, 7) = 'Error: '))"""
_EQUAL_REWARDS = same_reward_sql("min(reward)", "max(reward)")
_GROUP_MOMENTS = f"""SELECT group_id, min(version) AS version,
    avg(tokens * reward) - avg(tokens) * avg(reward) AS covariance,
    avg(tokens * tokens) - avg(tokens) * avg(tokens) AS length_variance,
    avg(reward * reward) - avg(reward) * avg(reward) AS reward_variance FROM (
    SELECT group_id, min(policy_version) AS version, CAST(sum(response_tokens) AS FLOAT) AS tokens,
    max(reward) AS reward FROM experiences WHERE {IS_ROLLOUT} AND reward IS NOT NULL GROUP BY group_id, episode_id
    HAVING count(truncate_status) = 0) AS finished GROUP BY group_id HAVING NOT {_EQUAL_REWARDS}"""


def truncated_episodes(stats: RunStats) -> Finding | None:
    truncated = stats.summarize(
        f"""SELECT group_id, policy_version AS version, stop_reason, use_count * trainable_tokens AS trained_tokens,
        reward, response AS reply FROM experiences WHERE {IS_ROLLOUT} AND truncate_status IS NOT NULL
        ORDER BY id DESC""",
        lambda row: {
            _LIMIT_SETTINGS.get(row["stop_reason"], "model.max_response_tokens"): 1,
            "trained": row["trained_tokens"] > 0,
            "scored": row["reward"] is not None,
        },
    )
    rates = stats.rates(truncated, stats.episodes)
    if rates.worst < 0.05:
        return None
    trained = int(truncated.sums.pop("trained"))
    penalty = "" if truncated.sums.pop("scored") else ", or penalize truncated responses with explorer.truncated_reward"
    [(setting, _)] = truncated.sums.most_common(1)
    rising, falling = rates.recent >= rates.early + 0.2, rates.recent <= rates.early - 0.2
    trend = " The rate is rising." if rising else " The rate is falling." if falling else ""
    masking = " The operator mask_response_truncated excludes their tokens from the loss." if trained else ""
    return truncated.finding(
        "cut_offs",
        rising or (rates.recent >= 0.5 and not falling),
        f"{truncated.count:,} episodes were truncated ({rates}), and {trained:,} of them were trained on.{trend}",
        f"Raise {setting}{penalty}.{masking}",
    )


def repeated_responses(stats: RunStats) -> Finding | None:
    """Find episodes that are stuck in a loop. Only the text is compared, so responses that ended normally count too."""
    loops = stats.summarize(
        f"""SELECT group_id, episode_id, min(policy_version) AS version, min(turn) - 2 AS from_turn,
        min(response) AS reply FROM (
        SELECT group_id, episode_id, policy_version, turn, response, lag(response) OVER turns AS last,
        lag(response, 2) OVER turns AS second_last, lag(turn, 2) OVER turns AS since FROM experiences
        WHERE {IS_ROLLOUT} AND prompt_tokens > 0 AND response_tokens BETWEEN 1 AND {SHORT_RESPONSE_TOKENS}
        AND group_id IN (SELECT group_id FROM experiences WHERE turn = 2)
        WINDOW turns AS (PARTITION BY group_id, episode_id ORDER BY turn)) AS short
        WHERE response = last AND response = second_last AND since = turn - 2
        GROUP BY group_id, episode_id ORDER BY version DESC, episode_id"""
    )
    rates = stats.rates(loops, stats.episodes)
    if rates.worst < 0.02:
        return None
    return loops.finding(
        "repeated_replies",
        rates.worst >= 0.25,
        f"{loops.count:,} episodes gave the same short response three turns in a row ({rates}).",
        "Check that model.max_model_len leaves enough tokens for a response, and that looping earns no reward. "
        + _DIVERGENCE_ADVICE,
    )


def collapsed_responses(stats: RunStats) -> Finding | None:
    total = sum(stats.records[version] for version in stats.recent_versions)
    since = min(stats.recent_versions, default=0)
    is_recent = f"{IS_ROLLOUT} AND prompt_tokens > 0 AND response_tokens > 0 AND coalesce(policy_version, 0) >= {since}"
    dominant = f"""SELECT substr(response, 1, 200), response_tokens FROM experiences WHERE {is_recent} GROUP BY 1, 2
        HAVING count(*) >= {0.6 * total:.1f} AND count(DISTINCT coalesce(task_id, group_id)) >= {MIN_COLLAPSED_TASKS}"""
    if not stats.fetch(dominant):
        return None
    identical = stats.summarize(
        f"""SELECT group_id, policy_version AS version, response AS reply FROM experiences
        WHERE {is_recent} AND (substr(response, 1, 200), response_tokens) IN ({dominant}) ORDER BY id DESC"""
    )
    return identical.finding(
        "collapsed_replies",
        identical.count >= 0.8 * total,
        f"{identical.count:,} responses since version {since} ({min(1, identical.count / total):.0%}) are identical, "
        "although their tasks differ.",
        f"Check that one fixed response cannot earn the reward. {_DIVERGENCE_ADVICE}",
    )


def no_reward_spread(stats: RunStats) -> Finding | None:
    tied = stats.summarize(
        f"""SELECT group_id, min(policy_version) AS version, min(reward) AS reward FROM experiences
        WHERE {IS_ROLLOUT} GROUP BY group_id HAVING {_EQUAL_REWARDS} AND min(episode_id) < max(episode_id)
        ORDER BY max(id) DESC"""
    )
    rates = stats.rates(tied, stats.groups)
    if rates.worst < 0.5:
        return None
    return tied.finding(
        "no_reward_spread",
        rates.overall >= 0.9,
        f"In {tied.count:,} groups, all scored episodes have the same reward, so none has an advantage ({rates}).",
        "The tasks are too hard or too easy, or the reward is broken. Raise explorer.group_size or "
        "explorer.temperature. The operator drop_equal_rewards replaces these groups with new ones.",
    )


def reward_tracks_length(stats: RunStats) -> Finding | None:
    """Correlate reward with length within groups, since a group's baseline removes the differences between groups.

    Truncated episodes are left out, because they are long and get a low reward by construction.
    """
    moments = ("covariance", "length_variance", "reward_variance")
    untied = stats.summarize(_GROUP_MOMENTS, lambda row: {name: row[name] for name in moments})
    covariance, length_variance, reward_variance = (untied.sums[name] for name in moments)
    if untied.count < MIN_CORRELATION_GROUPS or min(length_variance, reward_variance) <= 1e-12:
        return None
    correlation = covariance / math.sqrt(length_variance * reward_variance)
    if abs(correlation) < 0.6:
        return None
    correlated = stats.summarize(
        f"""SELECT group_id, version, covariance / nullif(length_variance, 0) AS reward_per_token
        FROM ({_GROUP_MOMENTS}) AS moments WHERE length_variance > 0 AND covariance {">" if correlation > 0 else "<"} 0
        ORDER BY abs(covariance) DESC, group_id"""
    )
    return correlated.finding(
        "reward_tracks_length",
        abs(correlation) >= 0.85,
        f"In {correlated.count:,} of {untied.count:,} groups whose rewards differ, "
        f"{'longer' if correlation > 0 else 'shorter'} episodes score higher. "
        f"Within groups, the correlation between reward and length is {correlation:+.2f}.",
        "Check that explorer.reward, or the DPO dataset, rewards what you want. Add the operator length_penalty to "
        "favor short responses, or lower it to favor them less.",
    )


def logprob_gap(stats: RunStats) -> Finding | None:
    """Find steps in which the trainer's logprobs differ from the sampler's.

    An on-policy step should have almost no gap. A stale step, or one that a replay changed, has a higher threshold.
    """
    steps = stats.summarize(
        f"""SELECT step, gap, on_policy FROM (
        SELECT step, max(CASE WHEN name = 'train/logprob_gap' THEN value END) AS gap,
        CASE WHEN max(CASE WHEN name <> 'train/logprob_gap' THEN value ELSE 0 END) = 0 THEN 1 ELSE 0 END AS on_policy
        FROM metrics WHERE name IN ('train/logprob_gap', 'train/staleness', 'replay/changed') GROUP BY step) AS steps
        WHERE gap > CASE WHEN on_policy = 1 THEN {ON_POLICY_GAP} ELSE {OFF_POLICY_GAP} END ORDER BY gap DESC""",
        lambda row: {"on_policy": row["on_policy"], "serious": row["gap"] > (0.1 if row["on_policy"] else 1.0)},
    )
    if not steps.count:
        return None
    return steps.finding(
        "logprob_gap",
        steps.sums["serious"] > 0,
        f"In {steps.count:,} steps the trainer's logprobs differ from the sampler's, by up to "
        f"{steps.examples[0]['gap']:.2f} per token. In {steps.sums['on_policy']:,} of them both had the same weights.",
        "A gap with the same weights means that the explorer and the trainer disagree on the model, its inputs or the "
        "sampling: compare with explorer.engine=torch. Otherwise lower sync.max_staleness, buffer.max_uses or "
        "trainer.learning_rate.",
    )


def entropy_collapse(stats: RunStats) -> Finding | None:
    rows = stats.fetch("SELECT value FROM metrics WHERE name = 'rollout/entropy' AND value IS NOT NULL ORDER BY step")
    early, recent = map(fmean, first_and_last_quarter([entropy for (entropy,) in rows]))
    has_fallen, is_low = recent < early / 5, recent < LOW_ENTROPY
    if not has_fallen and not is_low:
        return None
    steps = stats.summarize(
        f"""SELECT step, value AS entropy FROM metrics WHERE name = 'rollout/entropy'
        AND value < {max(early / 5, LOW_ENTROPY):.6g} ORDER BY step DESC"""
    )
    return steps.finding(
        "entropy_collapse",
        has_fallen and is_low,
        f"The policy hardly explores in {steps.count:,} steps: its entropy per token was {early:.3f} in the first "
        f"quarter of the run, and {recent:.3f} in the last.",
        "Lower trainer.learning_rate, or raise explorer.temperature or the algorithm's clip_high or kl_coef.",
    )


def stale_drops(stats: RunStats) -> Finding | None:
    dropped = stats.summarize(
        """SELECT group_id, min(policy_version) AS version FROM experiences WHERE dropped_by = 'stale'
        GROUP BY group_id ORDER BY 2 DESC, 1"""
    )
    rates = stats.rates(dropped, stats.groups)
    if rates.worst < 0.1:
        return None
    return dropped.finding(
        "stale_drops",
        rates.overall >= 0.5,
        f"{dropped.count:,} groups were dropped as stale before the trainer reached them ({rates}).",
        "Raise sync.max_staleness, or lower explorer.concurrency so that episodes finish sooner.",
    )


def stale_training(stats: RunStats) -> Finding | None:
    steps = stats.summarize(
        f"""SELECT step, value AS staleness FROM metrics WHERE name = 'train/staleness' AND value > {HIGH_STALENESS}
        ORDER BY value DESC, step"""
    )
    if not steps.count:
        return None
    return steps.finding(
        "stale_training",
        False,
        f"{steps.count:,} steps trained on records that were over {HIGH_STALENESS} versions old. The oldest was "
        f"{steps.examples[0]['staleness']:.0f} versions old.",
        "Lower sync.max_staleness or buffer.max_uses.",
    )


def untrained_tokens(stats: RunStats) -> Finding | None:
    """Find generated tokens that were masked or dropped. Unread groups count only once the run has finished."""
    unused = "use_count = 0" if stats.storage.read(run_state.get, run_state.FINISHED) else "status = 'dropped'"
    wasted = stats.summarize(
        f"""SELECT group_id, CASE WHEN {unused} THEN coalesce(dropped_by, 'never read') ELSE 'masked' END AS reason,
        response_tokens - CASE WHEN {unused} THEN 0 ELSE trainable_tokens END AS tokens FROM experiences
        WHERE {IS_ROLLOUT} AND response_tokens > 0 AND ({unused} OR trainable_tokens < response_tokens)
        ORDER BY id DESC""",
        lambda row: {row["reason"]: row["tokens"]},
    )
    tokens = wasted.sums.total()
    rate = tokens / max(1, tokens, stats.tokens.total())
    if rate < 0.3:
        return None
    reasons = ", ".join(
        f"{count:,} {reason if reason in ('masked', 'never read') else 'dropped by ' + reason}"
        for reason, count in wasted.sums.most_common(5)
    )
    return wasted.finding(
        "untrained_tokens",
        rate >= 0.9,
        f"{wasted.count:,} records have {tokens:,} generated tokens that were not trained on ({rate:.0%}): {reasons}.",
        "Relax what excludes them: operators, model.max_response_tokens, buffer.where or sync.max_staleness.",
    )


def failing_tasks(stats: RunStats) -> Finding | None:
    tasks = stats.summarize(
        """SELECT task_id, count(*) AS episodes, min(group_id) AS group_id, min(error) AS error FROM (
        SELECT task_id, group_id, error FROM failures UNION ALL
        SELECT task_id, group_id, coalesce(stop_reason, finish_reason) FROM experiences e
        WHERE finish_reason IN ('error', 'abort')
        AND NOT EXISTS (SELECT 1 FROM failures f WHERE f.episode_id = e.episode_id)) AS failed
        GROUP BY task_id ORDER BY 2 DESC, 1""",
        lambda row: {"episodes": row["episodes"]},
    )
    if not (failed := tasks.sums["episodes"]):
        return None
    rate = failed / max(failed, stats.episodes.total())
    return tasks.finding(
        "failing_tasks",
        rate >= 0.1,
        f"In {tasks.count:,} tasks, {failed:,} episodes failed or were aborted ({rate:.0%} of all episodes).",
        "`rollbook show RUN GROUP` and the `failures` view have the tracebacks. For timeouts and transient errors, "
        "raise explorer.timeout, explorer.reward_timeout or explorer.retries.",
    )


def malformed_tool_calls(stats: RunStats) -> Finding | None:
    malformed = stats.summarize(f"{_FAILED_CALLS} AND name IS NULL ORDER BY experience_id DESC, position")
    rate = malformed.count / stats.tool_calls
    if rate < 0.05:
        return None
    return malformed.finding(
        "malformed_tool_calls",
        rate >= 0.5,
        f"{malformed.count:,} of {stats.tool_calls:,} tool calls were malformed, so no tool ran ({rate:.0%}).",
        "Check that the chat template writes tool calls as the model does, and that model.max_response_tokens leaves "
        "room for a whole call. A model that cannot write calls yet needs SFT on examples first.",
    )


def failing_tool_calls(stats: RunStats) -> Finding | None:
    failed = stats.summarize(
        f"{_FAILED_CALLS} AND name IS NOT NULL ORDER BY experience_id DESC, position", lambda row: {row["name"]: 1}
    )
    rate = failed.count / stats.tool_calls
    # A tool that never works matters even if the calls of other tools far outnumber its own.
    broken = [name for name, count in failed.sums.items() if count == stats.calls_by_tool[name] >= MIN_BROKEN_CALLS]
    if rate < 0.1 and not broken:
        return None
    tools = ", ".join(
        f"{name} in {count:,} of {stats.calls_by_tool[name]:,}"
        for name, count in sorted(failed.sums.items(), key=lambda tool: (tool[0] not in broken, -tool[1]))[:5]
    )
    return failed.finding(
        "failing_tool_calls",
        rate >= 0.5,
        f"{failed.count:,} of {stats.tool_calls:,} tool calls failed ({rate:.0%}): {tools}.",
        "If the errors name arguments or unknown tools, make the tools' descriptions clearer. Otherwise fix the tool, "
        "or raise the workflow's tool_timeout.",
    )


def eval_in_training(stats: RunStats) -> Finding | None:
    """Find held-out prompts that also occur in rollouts or in expert examples.

    A prompt that several held-out tasks share is ignored, because it is an instruction that does not identify a task.
    """
    eval_prompts = """SELECT prompt FROM experiences WHERE split = 'eval' AND turn = 0 AND prompt <> ''
        GROUP BY prompt HAVING count(DISTINCT coalesce(task_id, group_id)) = 1"""
    [(total,)] = stats.fetch(f"SELECT count(*) FROM ({eval_prompts}) AS eval_prompts")
    if not total:
        return None
    leaked = stats.summarize(
        f"""SELECT prompt, min(task_id) AS task_id, min(group_id) AS group_id
        FROM experiences WHERE split <> 'eval' AND turn = 0 AND prompt IN ({eval_prompts})
        GROUP BY experiences.prompt ORDER BY 3"""
    )
    if not leaked.count:
        return None
    has_inputs = stats.storage.read(_has_inputs, leaked.examples[0]["group_id"])
    return leaked.finding(
        "eval_in_training",
        leaked.count >= 0.01 * total and not has_inputs,
        f"{leaked.count:,} of {total:,} held-out prompts also occur in training, which inflates their score."
        + (" Only their text was compared, and not their images or other inputs." if has_inputs else ""),
        "Remove these tasks from tasks.path or from tasks.eval_path.",
    )


def _has_inputs(db: Database, group_id: str) -> bool:
    group_pks = list(db.execute(sa.select(groups.c.seq).where(groups.c.id == group_id)).scalars())
    return any(record.inputs for stored in read.read_stored(db, group_pks) for record in stored.generated)
