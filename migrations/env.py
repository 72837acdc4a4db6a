"""Alembic's entry point. `monitor.state.schema` runs it inside a transaction of its own."""

from alembic import context

from monitor.state.schema import VERSION_TABLE_NAME

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE_NAME)
context.run_migrations()
