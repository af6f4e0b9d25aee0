"""Upgrade a database to the current format with Alembic, or reject one that a later release wrote."""

from pathlib import Path

import sqlalchemy as sa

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


def upgrade(connection: sa.Connection) -> None:
    """Run the missing migrations inside the caller's transaction."""
    from alembic import command  # Alembic is slow to import, and is seldom needed.
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, FORMAT)
