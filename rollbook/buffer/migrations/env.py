"""Alembic's entry point. `migrations.upgrade` passes it the open connection."""

from alembic import context

from rollbook.buffer.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
