"""The few SQL expressions that SQLite and PostgreSQL spell differently, and those that several modules share.

The tables as the newest migration leaves them. They are private; the views in `migrations/` are public.
"""

import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

FORMAT = "1"  # the newest migration
VERSION_TABLE = "rollbook_format"

# groups.state
UNFILTERED = 0  # stored; no operator has seen it
READY = 1  # operators have passed it
EXCLUDED_BY_WHERE = 2  # outside the run's `buffer.where`
CONSUMED = 3  # used `max_uses` times
DROPPED = 4
EVAL = 5
PRUNED = 6  # retention removed its records; the row keeps the id taken

# NEW or OPEN. The sum hides the column from `groups_by_state`, so that planners take the strategy's own index.
READABLE = "state + 0 < 2"

metadata = sa.MetaData()
_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _required(name: str, kind: Any, *extra: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *extra, nullable=False)


# One narrow row a group, so that leasing never touches text or tokens.
groups = sa.Table(
    "groups",
    metadata,
    sa.Column("seq", _Id, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _required("state", sa.SmallInteger),
    _required("priority", sa.Double),
    _required("use_count", sa.Integer),
    _required("born", sa.BigInteger),  # the newest ack when it was stored
    _required("last_used", sa.BigInteger),  # the ack of its last use or the one after its drop; else 0
    sa.Column("policy_version", sa.Integer),
    sa.Column("lease", sa.Text),
    sa.Column("lease_until", sa.Double),
    sa.Column("dropped_by", sa.Text),
    sa.Column("screened_by", sa.Text),  # signature of the operators that gave the verdict
    sa.Column("tally", sa.Text),  # JSON: what it adds to the rollout and operator metrics
    sa.Column("task_number", sa.BigInteger),
    sa.Column("attempt", sa.Integer),
    _required("created_at", sa.Double),
    sa.Index("groups_by_state", "state", "use_count", "last_used"),
)

# What people query. `id` is the group's seq times MAX_GROUP_RECORDS, plus the position in the group.
records = sa.Table(
    "records",
    metadata,
    sa.Column("id", _Id, primary_key=True, autoincrement=False),
    _required("group_seq", sa.BigInteger),
    sa.Column("task_id", sa.Text),
    sa.Column("episode_id", sa.Text),
    _required("turn", sa.Integer),
    sa.Column("policy_version", sa.Integer),
    _required("prompt_tokens", sa.Integer),
    _required("response_tokens", sa.Integer),
    _required("finish_reason", sa.Text),
    sa.Column("stop_reason", sa.Text),
    sa.Column("truncate_status", sa.Text),
    sa.Column("raw_reward", sa.Double),
    sa.Column("reward", sa.Double),
    _required("trainable_tokens", sa.Integer),
    sa.Column("dropped_by", sa.Text),
    _required("info", sa.Text),
    sa.Column("prompt_of", sa.BigInteger),  # the record that holds the same prompt, if this one does not
    sa.Column("prompt", sa.Text),
    _required("response", sa.Text),
    sa.Index("records_by_group", "group_seq"),
)

# What the trainer reads: the group as generated, and what operators made of it.
payloads = sa.Table(
    "payloads",
    metadata,
    sa.Column("group_seq", _Id, primary_key=True, autoincrement=False),
    sa.Column("verdict", sa.LargeBinary),
    _required("data", sa.LargeBinary),
)

media = sa.Table(
    "media",
    metadata,
    sa.Column("hash", sa.Text, primary_key=True),
    _required("data", sa.LargeBinary),
)

media_uses = sa.Table(
    "media_uses",
    metadata,
    sa.Column("group_seq", sa.BigInteger, primary_key=True),
    sa.Column("hash", sa.Text, primary_key=True),
    sa.Index("media_uses_by_hash", "hash"),
    sqlite_with_rowid=False,
)

# An ack's id is the buffer's clock: it orders uses and measures age.
acks = sa.Table(
    "acks",
    metadata,
    sa.Column("id", _Id, primary_key=True),
    sa.Column("step", sa.BigInteger),
    _required("lease", sa.Text),
    _required("created_at", sa.Double),
    sa.Index("acks_by_step", "step"),
)

uses = sa.Table(
    "uses",
    metadata,
    sa.Column("ack", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    _required("record_id", sa.BigInteger),
    sa.Column("advantage", sa.Double),
    sqlite_with_rowid=False,
)

measurements = sa.Table(
    "measurements",
    metadata,
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Double),
    sqlite_with_rowid=False,
)

run_state = sa.Table(
    "run_state",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    _required("value", sa.Text),  # JSON
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("role", sa.Text),
    _required("host", sa.Text),
    _required("pid", sa.Integer),
    _required("process_start", sa.Double),
    _required("heartbeat", sa.Double),
    _required("doing", sa.Text),
    sa.Column("loading", sa.BigInteger),  # the version of the weights that it is reading
)

# Tasks that were handed out and are not stored yet. One without a worker waits to be run again.
claims = sa.Table(
    "claims",
    metadata,
    sa.Column("task_number", _Id, primary_key=True, autoincrement=False),
    _required("attempt", sa.Integer),
    sa.Column("worker", sa.Text),
    sa.Column("policy_version", sa.Integer),
)

task_failures = sa.Table(
    "task_failures",
    metadata,
    sa.Column("episode_id", sa.Text, primary_key=True),
    _required("group_id", sa.Text),
    _required("task_id", sa.Text),
    _required("stage", sa.Text),
    _required("attempts", sa.Integer),
    _required("error", sa.Text),
    _required("traceback", sa.Text),
    _required("created_at", sa.Double),
)


class _Now(FunctionElement[float]):
    type = sa.Double()
    inherit_cache = True


@compiles(_Now)
def _now(element: _Now, compiler: SQLCompiler, **_: Any) -> str:
    if compiler.dialect.name == "sqlite":
        return "((julianday('now') - 2440587.5) * 86400.0)"
    return "date_part('epoch', statement_timestamp())"


class _List(sa.TypeDecorator[list[Any]]):
    impl = sa.types.NullType
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> Any:
        return json.dumps(value) if dialect.name == "sqlite" else value


class _Among(FunctionElement[bool]):
    inherit_cache = True


@compiles(_Among)
def _among(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"


def in_list(column: sa.ColumnElement[Any], parameter: str = "seqs") -> sa.ColumnElement[bool]:
    """`column IN` a list that is bound as one parameter: the statement is prepared once, for lists of any length."""
    return _Among(column, sa.bindparam(parameter, None, type_=_List()))


def matches(condition: str) -> sa.ColumnElement[bool]:
    """Whether one of a group's records meets a user's condition on the `experiences` view."""
    return sa.literal_column(
        f"EXISTS (SELECT 1 FROM experiences WHERE experiences.group_id = groups.id AND ({condition}\n))"
    )


NOW = _Now()  # seconds since 1970 by the database's clock, the only one that all machines share
LAST_ACK_ID = sa.select(sa.func.coalesce(sa.func.max(acks.c.id), sa.literal_column("0"))).scalar_subquery()
LAST_GROUP_PK = sa.select(sa.func.max(groups.c.seq))
UNLEASED = sa.or_(groups.c.lease_until.is_(None), groups.c.lease_until <= NOW)
NO_LEASE = {"lease": sa.null(), "lease_until": sa.null()}


OLDEST_CHECKPOINT = "oldest_checkpoint"  # its step; 0 stands for the base model
