"""Format 2: tasks and their history, the origin of each group, operators' state, and the episodes of a server.

It only adds. `upgrade` changes a buffer of format 1. `overlay` presents one as format 2 without changing it, and both
derive the new values from the old ones with the same SQL.
"""

revision = "2"
down_revision = "1"

# SQLite has had `->` and `->>` only since 3.38. Ubuntu 22.04 has 3.37, which cannot open a file whose views use them.
WORDS = {
    "sqlite": {
        "serial": "INTEGER",
        "key": "INTEGER",
        "bytes": "BLOB",
        "json": "TEXT",
        "find": "instr",
        "json_list": "json_group_array",
        "least": "min",
        "now": "(julianday('now') - 2440587.5) * 86400.0",
        "time": "strftime('%Y-%m-%d %H:%M:%f', created_at, 'unixepoch')",
        "published_version": "json_extract(value, '$.version')",
        "call_position": "c.key",
        **{f"call_{key}": f"json_extract(c.value, '$.{key}')" for key in ("name", "result", "error")},
        "call_arguments": "nullif(json_quote(json_extract(c.value, '$.arguments')), 'null')",
        "call_seconds": "CASE WHEN json_type(c.value, '$.seconds') IN ('real', 'integer') "
        "THEN json_extract(c.value, '$.seconds') END",
        "calls": "json_each(r.info, '$.tool_calls') c "
        "WHERE json_type(r.info, '$.tool_calls') = 'array' AND c.type = 'object'",
    },
    "postgresql": {
        "serial": "BIGSERIAL",
        "key": "BIGINT",
        "bytes": "BYTEA",
        "json": "jsonb",
        "find": "strpos",
        "json_list": "json_agg",
        "least": "least",
        "now": "date_part('epoch', statement_timestamp())",
        "time": "to_timestamp(created_at)",
        "published_version": "CAST(CAST(value AS json) ->> 'version' AS BIGINT)",
        "call_position": "c.number - 1",
        **{f"call_{key}": f"c.value ->> '{key}'" for key in ("name", "result", "error")},
        "call_arguments": "nullif(c.value -> 'arguments', 'null')",
        "call_seconds": "CASE WHEN jsonb_typeof(c.value -> 'seconds') = 'number' "
        "THEN CAST(c.value ->> 'seconds' AS DOUBLE PRECISION) END",
        "calls": "jsonb_path_query(CAST(r.info AS jsonb), 'strict $.tool_calls[*]', '{}', true) "
        "WITH ORDINALITY c (value, number) WHERE jsonb_typeof(c.value) = 'object'",
    },
}

NEW_COLUMNS = {
    "groups": {"source": "TEXT", "explorer": "TEXT", "parent_id": "TEXT", "added_by": "TEXT", "written": "SMALLINT"},
    "acks": {"outside_step": "BIGINT"},
}

NEW_TABLES = {
    "task_rows": """
        id TEXT NOT NULL PRIMARY KEY, source TEXT NOT NULL, split TEXT NOT NULL, prompt TEXT, answer TEXT,
        data TEXT NOT NULL""",
    "task_draws": """
        number {key} NOT NULL PRIMARY KEY, task_id TEXT NOT NULL, cohort TEXT, policy_version INTEGER, rewards TEXT,
        mean_reward DOUBLE PRECISION""",
    "operator_state": """
        id {serial} NOT NULL PRIMARY KEY, operator TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
        group_id TEXT NOT NULL""",
    "episodes": """
        seq {serial} NOT NULL PRIMARY KEY, id TEXT NOT NULL, key_hash TEXT, task_id TEXT, group_name TEXT,
        status TEXT NOT NULL, reward DOUBLE PRECISION, group_id TEXT, expired SMALLINT, expires_at DOUBLE PRECISION,
        created_at DOUBLE PRECISION NOT NULL, UNIQUE (id), UNIQUE (key_hash)""",
    "calls": """
        id TEXT NOT NULL PRIMARY KEY, episode_id TEXT NOT NULL, turn INTEGER NOT NULL, parent TEXT, digest TEXT,
        policy_version INTEGER, created_at DOUBLE PRECISION NOT NULL, prompt TEXT, response TEXT, data {bytes}""",
    "late_rewards": """
        episode_id TEXT NOT NULL PRIMARY KEY, group_seq BIGINT NOT NULL, reward DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL""",
    "setting_changes": """
        step BIGINT NOT NULL, key TEXT NOT NULL, old_value TEXT NOT NULL, new_value TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (step, key)""",
    "evaluation_claims": """
        policy_version INTEGER NOT NULL, task_id TEXT NOT NULL, worker TEXT, result TEXT,
        PRIMARY KEY (policy_version, task_id)""",
}

NEW_INDEXES = {
    "task_draws_by_task": "task_draws (task_id, number)",
    "task_draws_by_cohort": "task_draws (cohort, number)",
    "operator_state_by_key": "operator_state (operator, key, id)",
    "operator_state_by_group": "operator_state (group_id)",
    "acks_by_logged_step": "acks (coalesce(step, outside_step))",
    "groups_by_parent": "groups (parent_id) WHERE parent_id IS NOT NULL",
    "claims_by_worker": "claims (worker, task_number)",
    "episodes_by_status": "episodes (status, group_name)",
    "episodes_by_expiry": "episodes (status, expires_at)",
    "calls_by_episode": "calls (episode_id, turn)",
    "late_rewards_by_group": "late_rewards (group_seq)",
    "records_without_reward": "records (episode_id) WHERE raw_reward IS NULL AND episode_id IS NOT NULL",
}

# A run names a group `source:row:epoch`, or `source:row@version` in an evaluation. Its task's id is `source:row`.
SOURCE = """
CASE WHEN {find}(groups.id, ':') > 1 AND (groups.task_number IS NOT NULL OR EXISTS (
    SELECT 1 FROM records r WHERE r.id = groups.seq * 100000 AND {find}(r.task_id, ':') > 1
    AND substr(groups.id, 1, length(r.task_id) + 1) IN (r.task_id || ':', r.task_id || '@')
)) THEN substr(groups.id, 1, {find}(groups.id, ':') - 1) END"""

WRITTEN = """
CASE WHEN substr(groups.id, 1, 7) = 'expert:' AND groups.task_number IS NULL AND groups.state <> 5 AND EXISTS (
    SELECT 1 FROM run_state WHERE key = 'trainer_settings' AND {find}(value, '"trainer.expert": {{') > 0
) THEN 1 END"""

# The trainer commits a step with its metrics and advantages, and an ack from outside has neither. But if such an ack
# named the next step, a resuming trainer of format 1 trained on it. The weights then depend on it, so it stays a step.
# An ack is therefore set apart only if the trainer never reached its step, or committed that step with another ack.
IS_OUTSIDE_ACK = """
NOT EXISTS (SELECT 1 FROM uses WHERE uses.ack = acks.id AND uses.advantage IS NOT NULL) AND (
    acks.step < 1 OR NOT EXISTS (
        SELECT 1 FROM measurements m
        WHERE m.step >= acks.step AND m.name IN ('buffer/waiting', 'train/loss', 'replay/changed')
    ) AND acks.step > coalesce((SELECT {published_version} FROM run_state WHERE key = 'published'), 0) OR EXISTS (
        SELECT 1 FROM acks other JOIN uses ON uses.ack = other.id
        WHERE other.step = acks.step AND uses.advantage IS NOT NULL
    )
)"""

# A task number's visit is its last attempt. A pruned group still tells its task, but no longer its rewards.
EPISODE_REWARDS = """
FROM (
    SELECT max(r.raw_reward) AS reward FROM records r WHERE r.group_seq = g.seq
    GROUP BY coalesce(r.episode_id, CAST(r.id AS TEXT)) ORDER BY min(r.id)
) episode"""
DRAWS = f"""
SELECT
    g.task_number AS number,
    rtrim(rtrim(g.id, '0123456789~'), ':') AS task_id,
    CAST(NULL AS TEXT) AS cohort,
    g.policy_version,
    CASE WHEN g.state <> 6 THEN (SELECT CAST({{json_list}}(reward) AS TEXT) {EPISODE_REWARDS}) END AS rewards,
    (
        SELECT (coalesce(sum(reward), 0) + (count(*) - count(reward)) * {{least}}(coalesce(min(reward), 0), 0))
            / CAST(nullif(count(*), 0) AS DOUBLE PRECISION) {EPISODE_REWARDS}
    ) AS mean_reward
FROM {{old}}groups g
WHERE g.seq IN (SELECT max(seq) FROM {{old}}groups WHERE task_number IS NOT NULL GROUP BY task_number)"""

VIEWS = {
    "experiences": """
SELECT
    r.id,
    g.id AS group_id,
    r.task_id,
    coalesce(r.episode_id, g.id || '/' || (r.id - g.seq * 100000)) AS episode_id,
    r.turn,
    CASE WHEN g.state = 5 THEN 'eval' ELSE 'train' END AS split,
    r.policy_version,
    coalesce(r.prompt, (SELECT holder.prompt FROM records holder WHERE holder.id = r.prompt_of)) AS prompt,
    r.response,
    r.prompt_tokens,
    r.response_tokens,
    r.finish_reason,
    r.stop_reason,
    r.truncate_status,
    r.raw_reward,
    r.reward,
    r.trainable_tokens,
    CASE
        WHEN g.state = 5 THEN NULL
        WHEN r.dropped_by IS NOT NULL OR (g.state = 4 AND g.use_count = 0) THEN 'dropped'
        WHEN g.lease_until > {now} THEN 'leased'
        WHEN g.use_count > 0 THEN 'trained'
        ELSE 'ready'
    END AS status,
    coalesce(r.dropped_by, g.dropped_by) AS dropped_by,
    CASE WHEN r.dropped_by IS NULL THEN g.use_count ELSE 0 END AS use_count,
    g.priority,
    CAST(r.info AS {json}) AS info,
    {time} AS created_at,
    g.source,
    g.explorer,
    g.written IS NOT NULL AS written,
    g.parent_id,
    g.added_by
FROM records r JOIN groups g ON g.seq = r.group_seq""",
    "training_log": """
SELECT coalesce(a.step, a.outside_step) AS step, g.id AS group_id, u.record_id AS experience_id, u.advantage
FROM acks a JOIN uses u ON u.ack = a.id JOIN groups g ON g.seq = u.record_id / 100000""",
    "tasks": """
SELECT
    t.id, t.source, t.split, t.prompt, t.answer, CAST(t.data AS {json}) AS data,
    (SELECT count(*) FROM task_draws d WHERE d.task_id = t.id) AS visits,
    (SELECT avg(d.mean_reward) FROM task_draws d WHERE d.task_id = t.id) AS mean_reward
FROM task_rows t""",
    "task_history": """
SELECT
    number, task_id, row_number() OVER (PARTITION BY task_id ORDER BY number) - 1 AS visit, policy_version,
    CAST(rewards AS {json}) AS rewards, mean_reward
FROM task_draws""",
    "tool_calls": """
SELECT
    r.id AS experience_id,
    g.id AS group_id,
    r.task_id,
    coalesce(r.episode_id, g.id || '/' || (r.id - g.seq * 100000)) AS episode_id,
    r.turn,
    {call_position} AS position,
    {call_name} AS name,
    {call_arguments} AS arguments,
    {call_result} AS result,
    {call_error} AS error,
    {call_seconds} AS seconds
FROM records r JOIN groups g ON g.seq = r.group_seq, {calls}""",
    "served_episodes": "SELECT id, task_id, group_name, status, reward, group_id, {time} AS created_at FROM episodes",
    "pending_calls": "SELECT id, episode_id, turn, policy_version, prompt, response FROM calls WHERE data IS NOT NULL",
}


def upgrade() -> None:
    from alembic import op  # Alembic is slow to import, and `overlay` does not need it.

    dialect = op.get_bind().dialect.name
    statements = [
        f"ALTER TABLE {table} ADD COLUMN {name} {kind}"
        for table, columns in NEW_COLUMNS.items()
        for name, kind in columns.items()
    ]
    statements += [f"CREATE TABLE {name} ({columns})" for name, columns in NEW_TABLES.items()]
    statements += [f"CREATE INDEX {name} ON {definition}" for name, definition in NEW_INDEXES.items()]
    statements += [
        f"UPDATE groups SET source = {SOURCE}, written = {WRITTEN} WHERE {{find}}(id, ':') > 1",
        f"UPDATE acks SET outside_step = step, step = NULL WHERE step IS NOT NULL AND {IS_OUTSIDE_ACK}",
        f"INSERT INTO task_draws {DRAWS}",
    ]
    for name, query in VIEWS.items():
        if name not in ("experiences", "training_log"):
            statements.append(f"CREATE VIEW {name} AS {query}")
        elif dialect == "sqlite":
            statements += [f"DROP VIEW {name}", f"CREATE VIEW {name} AS {query}"]
        else:  # Replacing a view keeps its grants, and the views that a user has built on it.
            statements.append(f"CREATE OR REPLACE VIEW {name} AS {query}")
    for statement in statements:
        op.execute(statement.format(**WORDS[dialect], old=""))


def overlay(dialect: str, schema: str) -> list[str]:
    """Return the statements that make one connection see a buffer of format 1 as `upgrade` would leave it.

    They create temporary tables and views, which hide those of the same name in `schema`. An outside ack keeps its
    `step`, because a computed column could not use the index.
    """
    views = {
        "groups": f"""
            SELECT groups.*, {SOURCE} AS source, CAST(NULL AS TEXT) AS explorer, CAST(NULL AS TEXT) AS parent_id,
                CAST(NULL AS TEXT) AS added_by, {WRITTEN} AS written
            FROM {{old}}groups groups""",
        "acks": "SELECT *, CAST(NULL AS BIGINT) AS outside_step FROM {old}acks",
        "task_draws": DRAWS,
        **{name: query for name, query in VIEWS.items() if name != "training_log"},  # It has the same rows.
    }
    statements = [f"CREATE TEMP TABLE {name} ({columns})" for name, columns in NEW_TABLES.items() if name not in views]
    statements += [f"CREATE TEMP VIEW {name} AS {query}" for name, query in views.items()]
    return [statement.format(**WORDS[dialect], old=f"{schema}.") for statement in statements]
