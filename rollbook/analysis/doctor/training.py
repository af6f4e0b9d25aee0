"""Checks on what the trainer made of the rollouts."""

from statistics import fmean

from rollbook.analysis.doctor.patient import Finding, Patient, quarters
from rollbook.buffer.control import state

GAP = 0.03  # nats a token; bfloat16 sampling stays below it
OFF_POLICY_GAP = 0.5
STALENESS = 8
LOW_ENTROPY = 0.05


def logprob_gap(patient: Patient) -> Finding | None:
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


def entropy_collapse(patient: Patient) -> Finding | None:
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


def stale_drops(patient: Patient) -> Finding | None:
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


def stale_training(patient: Patient) -> Finding | None:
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


def untrained_tokens(patient: Patient) -> Finding | None:
    """Until the run has finished, a group that waits may yet train."""
    lost = "use_count = 0" if patient.storage.read(state.get, state.FINISHED) else "status = 'dropped'"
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
