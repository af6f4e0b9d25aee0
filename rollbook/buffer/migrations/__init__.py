"""Bring a database to the current format with Alembic, or refuse one that a later release wrote."""

from pathlib import Path

import sqlalchemy as sa

from rollbook.buffer.schema import FORMAT, VERSION_TABLE
from rollbook.errors import StorageError


def stored_format(connection: sa.Connection) -> str | None:
    """The database's format, or None if it holds no buffer."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    found = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found not in {str(number) for number in range(1, int(FORMAT) + 1)}:
        raise StorageError(
            f"The buffer has format {found}, which is newer than this release reads ({FORMAT}). Upgrade Rollbook."
        )
    return str(found)


def upgrade(connection: sa.Connection) -> None:
    """Run the missing migrations inside the caller's transaction."""
    from alembic import command  # slow to import, and seldom needed
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, FORMAT)
