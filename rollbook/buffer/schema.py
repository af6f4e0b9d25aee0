"""The buffer's tables as the newest migration leaves them, and the SQL expressions that several modules share.

The tables are private. Users query the views, which are defined in `migrations/`.
"""

import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

FORMAT = "1"  # The revision of the newest migration.
VERSION_TABLE = "rollbook_format"
OLDEST_CHECKPOINT = "oldest_checkpoint"  # The `run_state` key for that checkpoint's step. Step 0 is the base model.

# These are the values of `groups.state`.
UNFILTERED = 0  # The operators have not run on the group yet.
READY = 1  # The operators have kept it.
EXCLUDED_BY_WHERE = 2  # It does not match the run's `buffer.where`.
CONSUMED = 3  # It has been used `max_uses` times.
DROPPED = 4
EVAL = 5
PRUNED = 6  # Retention has deleted its records. The row remains, so that its id cannot be put again.

# This means UNFILTERED or READY. The `+ 0` makes the planner skip `groups_by_state` and use the strategy's index.
READABLE = "state + 0 < 2"

Row = dict[str, Any]  # A row of a table, by column name.

metadata = sa.MetaData()
_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _required(name: str, column_type: type[sa.types.TypeEngine[Any]]) -> sa.Column[Any]:
    return sa.Column(name, column_type, nullable=False)


# Each group has one narrow row, so that leasing never reads text or tokens.
groups = sa.Table(
    "groups",
    metadata,
    sa.Column("seq", _Id, primary_key=True),  # The arrival order. Python code calls it `group_pk`.
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _required("state", sa.SmallInteger),
    _required("priority", sa.Double),
    _required("use_count", sa.Integer),
    _required("born", sa.BigInteger),  # The id of the newest ack when the group was stored.
    _required("last_used", sa.BigInteger),  # The ack of its last use, or the first ack after its drop, or else 0.
    sa.Column("policy_version", sa.Integer),
    sa.Column("lease", sa.Text),
    sa.Column("lease_until", sa.Double),
    sa.Column("dropped_by", sa.Text),
    sa.Column("screened_by", sa.Text),  # The signature of the operators that filtered it.
    sa.Column("tally", sa.Text),  # JSON: what it adds to the sums behind the rollout and operator metrics.
    sa.Column("task_number", sa.BigInteger),
    sa.Column("attempt", sa.Integer),
    _required("created_at", sa.Double),
    sa.Index("groups_by_state", "state", "use_count", "last_used"),
)

# The columns that users query. A record's `id` is `group_seq * MAX_GROUP_RECORDS` plus its position in the group.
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
    sa.Column("prompt_of", sa.BigInteger),  # The record that stores the same prompt, if `prompt` is null here.
    sa.Column("prompt", sa.Text),
    _required("response", sa.Text),
    sa.Index("records_by_group", "group_seq"),
)

# The trainer reads these blobs: `data` is the group as generated, and `verdict` is its packed `FilterResult`.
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

# The ids of the acks serve as the buffer's clock: they order the uses of groups and measure their age.
acks = sa.Table(
    "acks",
    metadata,
    sa.Column("id", _Id, primary_key=True),
    sa.Column("step", sa.BigInteger),
    _required("lease", sa.Text),
    _required("created_at", sa.Double),
    sa.Index("acks_by_step", "step"),
)

# The training log has one row for each record that an ack used.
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
    sa.Column("loading", sa.BigInteger),  # The version of the weights that the worker is reading.
)

# These tasks were assigned, but their groups are not stored yet. A claim without a worker waits to be run again.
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
def _compile_now(element: _Now, compiler: SQLCompiler, **_: object) -> str:
    if compiler.dialect.name == "sqlite":
        return "((julianday('now') - 2440587.5) * 86400.0)"
    return "date_part('epoch', statement_timestamp())"


class _ListParameter(sa.TypeDecorator[list[Any]]):
    impl = sa.types.NullType
    cache_ok = True

    def process_bind_param(self, value: list[Any] | None, dialect: sa.Dialect) -> object:
        return json.dumps(value) if dialect.name == "sqlite" else value


class _InList(FunctionElement[bool]):
    inherit_cache = True


@compiles(_InList)
def _compile_in_list(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY({values})"


def in_list(column: sa.ColumnElement[Any], parameter: str = "seqs") -> sa.ColumnElement[bool]:
    """Return the SQL condition `column IN list`. The caller binds the whole list to the one parameter `parameter`.

    The statement is therefore prepared only once, for lists of any length.
    """
    return _InList(column, sa.bindparam(parameter, None, type_=_ListParameter()))


def matches(condition: str) -> sa.ColumnElement[bool]:
    """Return SQL that is true for a group if any of its records meets a condition on the `experiences` view."""
    return sa.literal_column(
        f"EXISTS (SELECT 1 FROM experiences WHERE experiences.group_id = groups.id AND ({condition}\n))"
    )


NOW = _Now()  # The Unix time by the database's clock, which is the only clock that all machines share.
LAST_ACK_ID = sa.select(sa.func.coalesce(sa.func.max(acks.c.id), sa.literal_column("0"))).scalar_subquery()
LAST_GROUP_PK = sa.select(sa.func.max(groups.c.seq))
UNLEASED = sa.or_(groups.c.lease_until.is_(None), groups.c.lease_until <= NOW)
NO_LEASE = {"lease": sa.null(), "lease_until": sa.null()}
