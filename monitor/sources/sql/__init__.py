"""Reads counts from SQL databases: schema introspection, the aggregate query, and its execution in each dialect."""
