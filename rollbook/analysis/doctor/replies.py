"""Checks on what the policy wrote."""

from rollbook.analysis.doctor.patient import Finding, Patient

SHORT_TOKENS = 32
MIN_TASKS = 4  # fewer may well share an answer

_LIMITS = {"max_prompt_tokens": "model.max_prompt_tokens", "max_model_len": "model.max_model_len"}
_RUNAWAY = "Lower trainer.learning_rate, or set the algorithm's kl_coef."


def cut_offs(patient: Patient) -> Finding | None:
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


def repeated_replies(patient: Patient) -> Finding | None:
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


def collapsed_replies(patient: Patient) -> Finding | None:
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
