"""The few SQL expressions that SQLite and PostgreSQL spell differently, and those that several modules share."""

import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from rollbook.buffer.schema import acks, groups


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


def among(column: sa.ColumnElement[Any], parameter: str = "seqs") -> sa.ColumnElement[bool]:
    """`column IN` a list that is bound as one parameter: the statement is prepared once, for lists of any length."""
    return _Among(column, sa.bindparam(parameter, None, type_=_List()))


def matches(condition: str) -> sa.ColumnElement[bool]:
    """Whether one of a group's records meets a user's condition on the `experiences` view."""
    return sa.literal_column(
        f"EXISTS (SELECT 1 FROM experiences WHERE experiences.group_id = groups.id AND ({condition}\n))"
    )


NOW = _Now()  # seconds since 1970 by the database's clock, the only one that all machines share
CLOCK = sa.select(sa.func.coalesce(sa.func.max(acks.c.id), sa.literal_column("0"))).scalar_subquery()
LAST_SEQ = sa.select(sa.func.max(groups.c.seq))
UNLEASED = sa.or_(groups.c.lease_until.is_(None), groups.c.lease_until <= NOW)
NO_LEASE = {"lease": sa.null(), "lease_until": sa.null()}
