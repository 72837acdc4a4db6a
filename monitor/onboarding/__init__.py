"""The `init` command, which infers a config from a database, and `validate`, which checks one against it."""
