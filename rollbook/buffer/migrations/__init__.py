"""Upgrade a database to the current format with Alembic, or let a reader see it in that format without changing it."""

from pathlib import Path

import sqlalchemy as sa

from rollbook.buffer import liveness
from rollbook.buffer.schema import FORMAT, VERSION_TABLE
from rollbook.errors import StorageError


def stored_format(connection: sa.Connection) -> str | None:
    """Return the database's format, or None if it holds no buffer. Raise StorageError if the format is too new."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    revision = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision not in {str(number) for number in range(1, int(FORMAT) + 1)}:
        raise StorageError(
            f"The buffer has format {revision}, which is newer than this release reads ({FORMAT}). Upgrade Rollbook."
        )
    return str(revision)


def check_no_live_workers(connection: sa.Connection, name: str) -> None:
    """Raise StorageError if workers of an earlier release use the buffer. They could not write to the new tables."""
    if running := liveness.live_workers(connection):
        described = ", ".join(f"{worker.role} {worker.pid} on {worker.host.split()[0]}" for worker in running)
        raise StorageError(
            f"{name} must be upgraded to format {FORMAT}, but an earlier release is still using it: {described}. "
            "Nothing was changed. Stop that run first. "
            f"If its machine is gone, try again in {liveness.HEARTBEAT_TIMEOUT:.0f} s."
        )


def upgrade(connection: sa.Connection) -> None:
    """Run the missing migrations inside the caller's transaction."""
    from alembic import command  # Alembic is slow to import, and is seldom needed.
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, FORMAT)


def overlay(dialect: sa.Dialect) -> str:
    """Return an SQL script that makes one connection see a buffer of format 1 in the current format."""
    from rollbook.buffer.migrations.versions import format_2

    schema = dialect.identifier_preparer.quote_identifier(dialect.default_schema_name or "main")
    return ";".join(format_2.overlay(dialect.name, schema))
