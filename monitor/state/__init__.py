"""The state store: counts, alert state and the outbox, in SQLite or PostgreSQL."""
