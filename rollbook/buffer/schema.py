"""The buffer's tables as the newest migration leaves them, and the SQL expressions that several modules share.

The tables are private. Users query the views, which are defined in `migrations/`.
"""

import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

FORMAT = "2"  # The revision of the newest migration.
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
ADDED = 7  # An operator added it. It joins a batch on top of `groups_per_step`, so flow control ignores it.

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
    sa.Column("source", sa.Text),  # The name of the dataset that its task came from.
    sa.Column("explorer", sa.Text),  # The `Worker.name` of the explorer that generated it.
    sa.Column("parent_id", sa.Text),  # If an operator added the group, the id of the group that it was filtering.
    sa.Column("added_by", sa.Text),  # The name of that operator.
    sa.Column("written", sa.SmallInteger),  # 1 for a `WrittenGroup`, and otherwise null.
    sa.Index("groups_by_state", "state", "use_count", "last_used"),
    sa.Index("groups_by_parent", "parent_id"),  # It holds only the groups that have a parent.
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
    sa.Index("records_without_reward", "episode_id"),  # It holds only those with an `episode_id` and no `raw_reward`.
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
    sa.Column("step", sa.BigInteger),  # The trainer's step.
    _required("lease", sa.Text),
    _required("created_at", sa.Double),
    sa.Column("outside_step", sa.BigInteger),  # The step that a `Lease.ack` named. The trainer never redoes it.
    sa.Index("acks_by_step", "step"),
    sa.Index("acks_by_logged_step", sa.text("coalesce(step, outside_step)")),  # `training_log` shows this as `step`.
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
    sa.Index("claims_by_worker", "worker", "task_number"),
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

# A task is stored at its first use, and is never pruned.
task_rows = sa.Table(
    "task_rows",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _required("source", sa.Text),
    _required("split", sa.Text),  # "train" or "eval"
    sa.Column("prompt", sa.Text),
    sa.Column("answer", sa.Text),
    _required("data", sa.Text),  # JSON: the dataset's row, without its media.
)

# Each task number has one row, which is never pruned.
task_draws = sa.Table(
    "task_draws",
    metadata,
    sa.Column("number", _Id, primary_key=True, autoincrement=False),
    _required("task_id", sa.Text),
    sa.Column("cohort", sa.Text),  # Tasks with the same value in the sampler's `by` column share one.
    sa.Column("policy_version", sa.Integer),
    sa.Column("rewards", sa.Text),  # JSON: each episode's raw reward. It is null until the visit's group is stored.
    sa.Column("mean_reward", sa.Double),
    sa.Index("task_draws_by_task", "task_id", "number"),
    sa.Index("task_draws_by_cohort", "cohort", "number"),
)

# Each write to an operator's state is a new row, so that a replay can leave out those of the groups that it omits.
operator_state = sa.Table(
    "operator_state",
    metadata,
    sa.Column("id", _Id, primary_key=True),  # The order of the writes.
    _required("operator", sa.Text),
    _required("key", sa.Text),
    _required("value", sa.Text),  # JSON
    _required("group_id", sa.Text),  # The group whose filter result the write was committed with.
    sa.Index("operator_state_by_key", "operator", "key", "id"),
    sa.Index("operator_state_by_group", "group_id"),
)

# These are the episodes of agents that call a server. They wait here until they are rewarded and put into a group.
episodes = sa.Table(
    "episodes",
    metadata,
    sa.Column("seq", _Id, primary_key=True),  # The arrival order.
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("key_hash", sa.Text, unique=True),  # The API key itself is never stored.
    sa.Column("task_id", sa.Text),
    sa.Column("group_name", sa.Text),  # The group that the client asked for.
    _required("status", sa.Text),  # "open", "ended" or "grouped"
    sa.Column("reward", sa.Double),
    sa.Column("group_id", sa.Text),
    sa.Column("expired", sa.SmallInteger),  # 1 if it was dropped for lack of a reward, and otherwise null.
    sa.Column("expires_at", sa.Double),
    _required("created_at", sa.Double),
    sa.Index("episodes_by_status", "status", "group_name"),
    sa.Index("episodes_by_expiry", "status", "expires_at"),
)

# Grouping an episode clears the digest, text and data of its calls. The rows remain, since a reward may name a call.
calls = sa.Table(
    "calls",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),  # The id of the completion.
    _required("episode_id", sa.Text),
    _required("turn", sa.Integer),
    sa.Column("parent", sa.Text),  # The call whose tokens this one extends.
    sa.Column("digest", sa.Text),  # A hash of its tools, messages and response, by which a later call finds it.
    sa.Column("policy_version", sa.Integer),
    _required("created_at", sa.Double),
    sa.Column("prompt", sa.Text),
    sa.Column("response", sa.Text),
    sa.Column("data", sa.LargeBinary),  # The rest of its record, with only the tokens and media beyond the parent's.
    sa.Index("calls_by_episode", "episode_id", "turn"),
)

# These rewards came after their episodes had been stored without one.
late_rewards = sa.Table(
    "late_rewards",
    metadata,
    sa.Column("episode_id", sa.Text, primary_key=True),
    _required("group_seq", sa.BigInteger),
    _required("reward", sa.Double),
    _required("created_at", sa.Double),
    sa.Index("late_rewards_by_group", "group_seq"),
)

setting_changes = sa.Table(
    "setting_changes",
    metadata,
    sa.Column("step", sa.BigInteger, primary_key=True),  # The first step with the new value.
    sa.Column("key", sa.Text, primary_key=True),
    _required("old_value", sa.Text),  # JSON
    _required("new_value", sa.Text),  # JSON
    _required("created_at", sa.Double),
)

# Explorers that share an evaluation claim its tasks here. A claim without a worker or a result waits to be run.
evaluation_claims = sa.Table(
    "evaluation_claims",
    metadata,
    sa.Column("policy_version", sa.Integer, primary_key=True),
    sa.Column("task_id", sa.Text, primary_key=True),
    sa.Column("worker", sa.Text),
    sa.Column("result", sa.Text),  # JSON: what the task adds to the evaluation's metrics.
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
