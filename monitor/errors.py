"""Errors that the user can act on. Their messages are printed verbatim, so they must not contain secrets."""


class MonitorError(Exception):
    exit_status = 1


class SourceError(MonitorError):
    """The source database could not be read. A retry may succeed."""


class StateError(MonitorError):
    """The state store could not be opened, read or written."""


class StateClosedError(StateError):
    """The state store was closed for shutdown. The next start repeats the work that was not saved."""


class ConfigError(MonitorError):
    """The command line or the config is invalid. A retry cannot succeed."""

    exit_status = 2


class DataError(ConfigError):
    """The data contradicts the config."""
