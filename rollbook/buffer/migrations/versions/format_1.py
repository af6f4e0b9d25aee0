"""Format 1: the tables, and the public views over them."""

from alembic import op

revision = "1"
down_revision = None

WORDS = {
    "sqlite": {
        "serial": "INTEGER",
        "key": "INTEGER",
        "bytes": "BLOB",
        "clustered": "WITHOUT ROWID",
        "now": "(julianday('now') - 2440587.5) * 86400.0",
        "time": "strftime('%Y-%m-%d %H:%M:%f', created_at, 'unixepoch')",
        "info": "r.info",
    },
    "postgresql": {
        "serial": "BIGSERIAL",
        "key": "BIGINT",
        "bytes": "BYTEA",
        "clustered": "",
        "now": "date_part('epoch', statement_timestamp())",
        "time": "to_timestamp(created_at)",
        "info": "CAST(r.info AS jsonb)",
    },
}

STATEMENTS = """
CREATE TABLE groups (
    seq {serial} NOT NULL PRIMARY KEY, id TEXT NOT NULL, state SMALLINT NOT NULL,
    priority DOUBLE PRECISION NOT NULL, use_count INTEGER NOT NULL, born BIGINT NOT NULL, last_used BIGINT NOT NULL,
    policy_version INTEGER, lease TEXT, lease_until DOUBLE PRECISION, dropped_by TEXT, screened_by TEXT, tally TEXT,
    task_number BIGINT, attempt INTEGER, created_at DOUBLE PRECISION NOT NULL, UNIQUE (id)
);
CREATE INDEX groups_by_state ON groups (state, use_count, last_used);

CREATE TABLE records (
    id {key} NOT NULL PRIMARY KEY, group_seq BIGINT NOT NULL, task_id TEXT, episode_id TEXT, turn INTEGER NOT NULL,
    policy_version INTEGER, prompt_tokens INTEGER NOT NULL, response_tokens INTEGER NOT NULL,
    finish_reason TEXT NOT NULL, stop_reason TEXT, truncate_status TEXT, raw_reward DOUBLE PRECISION,
    reward DOUBLE PRECISION, trainable_tokens INTEGER NOT NULL, dropped_by TEXT, info TEXT NOT NULL,
    prompt_of BIGINT, prompt TEXT, response TEXT NOT NULL
);
CREATE INDEX records_by_group ON records (group_seq);

CREATE TABLE payloads (group_seq {key} NOT NULL PRIMARY KEY, verdict {bytes}, data {bytes} NOT NULL);

CREATE TABLE media (hash TEXT NOT NULL PRIMARY KEY, data {bytes} NOT NULL);
CREATE TABLE media_uses (group_seq BIGINT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (group_seq, hash)) {clustered};
CREATE INDEX media_uses_by_hash ON media_uses (hash);

CREATE TABLE acks (
    id {serial} NOT NULL PRIMARY KEY, step BIGINT, lease TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX acks_by_step ON acks (step);

CREATE TABLE uses (
    ack BIGINT NOT NULL, position INTEGER NOT NULL, record_id BIGINT NOT NULL, advantage DOUBLE PRECISION,
    PRIMARY KEY (ack, position)
) {clustered};

CREATE TABLE measurements (
    step BIGINT NOT NULL, name TEXT NOT NULL, value DOUBLE PRECISION, PRIMARY KEY (step, name)
) {clustered};

CREATE TABLE run_state (key TEXT NOT NULL PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE workers (
    id TEXT NOT NULL PRIMARY KEY, role TEXT NOT NULL, host TEXT NOT NULL, pid INTEGER NOT NULL,
    process_start DOUBLE PRECISION NOT NULL, heartbeat DOUBLE PRECISION NOT NULL, doing TEXT NOT NULL, loading BIGINT
);

CREATE TABLE claims (
    task_number {key} NOT NULL PRIMARY KEY, attempt INTEGER NOT NULL, worker TEXT, policy_version INTEGER
);

CREATE TABLE task_failures (
    episode_id TEXT NOT NULL PRIMARY KEY, group_id TEXT NOT NULL, task_id TEXT NOT NULL, stage TEXT NOT NULL,
    attempts INTEGER NOT NULL, error TEXT NOT NULL, traceback TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL
);

CREATE VIEW experiences AS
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
    {info} AS info,
    {time} AS created_at
FROM records r JOIN groups g ON g.seq = r.group_seq;

CREATE VIEW training_log AS
SELECT a.step, g.id AS group_id, u.record_id AS experience_id, u.advantage
FROM acks a JOIN uses u ON u.ack = a.id JOIN groups g ON g.seq = u.record_id / 100000;

CREATE VIEW metrics AS SELECT step, name, value FROM measurements;

CREATE VIEW failures AS
SELECT task_id, group_id, episode_id, stage, attempts, error, traceback, {time} AS created_at FROM task_failures
"""


def upgrade() -> None:
    dialect = op.get_bind().dialect.name
    for statement in STATEMENTS.format(**WORDS[dialect]).split(";"):
        op.execute(statement)
    if dialect == "postgresql":  # compressing costs more time than it saves space
        op.execute("ALTER TABLE payloads ALTER data SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE media ALTER data SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE records ALTER prompt SET STORAGE EXTERNAL, ALTER response SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE records SET (toast_tuple_target = 8160)")
