"""Database URLs and passwords, shared by the sources and the state store."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote, quote_plus

from pydantic import PrivateAttr, SecretStr, ValidationInfo, model_validator
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from monitor.config.values import FilePath, Section, resolve_config_path

_FILE_BACKENDS = ("sqlite", "duckdb")
# Replaces a missing or unsupported driver name with the driver that this package's extras install.
_DRIVERS = {
    **dict.fromkeys(["postgres", "postgresql", "postgresql+psycopg2", "postgresql+asyncpg"], "postgresql+psycopg"),
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
    "clickhouse": "clickhousedb",
}
_SECRET_OPTION = re.compile("pass|pwd|secret|token|key|auth", re.IGNORECASE)
# The text after an @ in a password would be parsed as the host and appear in errors. A query value may contain an @.
_AT_IN_PASSWORD = re.compile(r"[^:]+://[^:/]*:[^@]*@[^?]*(\?[^=]*)?@")
# libpq's `options` are separated by whitespace, and a backslash escapes the next character.
_LIBPQ_ARGUMENT = re.compile(r"(?:-c\s+)?(?:\\.|\S)+", re.DOTALL)
_SEARCH_PATH_ARGUMENT = re.compile(r"(?:-c\s*|--)(?i:search[_-]path)=(.*)", re.DOTALL)


class Password(Section):
    password: SecretStr | None = None
    """A password, which may contain any character."""
    password_file: FilePath | None = None
    """A file that contains the password."""

    _resolved_password: SecretStr | None = PrivateAttr(None)

    @property
    def resolved_password(self) -> str | None:
        return self._resolved_password.get_secret_value() if self._resolved_password else None

    @model_validator(mode="after")
    def _read_password(self) -> Self:
        if self.password and self.password_file:
            raise ValueError("give `password` or `password_file`, not both")
        self._resolved_password = self.password
        if self.password_file:
            try:
                self._resolved_password = SecretStr(self.password_file.read_text("utf-8-sig").rstrip("\r\n"))
            except (OSError, UnicodeError):
                raise ValueError(f"`password_file` {self.password_file} is not a readable text file") from None
        return self


class DatabaseAddress(Password):
    url: SecretStr
    """A SQLAlchemy URL."""

    _parsed_url: URL = PrivateAttr()
    _base_directory: Path = PrivateAttr()

    @property
    def resolved_url(self) -> URL:
        """The URL with the password included and any file path made absolute."""
        return self._parsed_url.set(password=self.resolved_password) if self.resolved_password else self._parsed_url

    @property
    def base_directory(self) -> Path:
        """The directory against which relative paths are resolved."""
        return self._base_directory

    def redact_secrets(self, text: str) -> str:
        """Return `text`, such as a driver's error message, with the password and any token of this URL masked."""
        url = self.resolved_url
        secret_options = [values for name, values in url.normalized_query.items() if _SECRET_OPTION.search(name)]
        for secret in filter(None, [url.password, *(value for values in secret_options for value in values)]):
            for encoded_secret in (secret, quote(secret, safe=""), quote_plus(secret)):
                text = text.replace(encoded_secret, "***")
        return text

    @model_validator(mode="after")
    def _parse_url(self, info: ValidationInfo) -> Self:
        try:
            url = make_url(self.url.get_secret_value().strip())
        except (ArgumentError, ValueError):
            url = None
        if url is None or _AT_IN_PASSWORD.match(self.url.get_secret_value().strip()) or "@" in (url.host or ""):
            raise ValueError(
                "`url` is not a database URL such as postgresql://user@host/db or sqlite:///file.db. "
                "Put a password that contains @, : or / under `password`"
            )
        if url.get_backend_name() in _FILE_BACKENDS and url.database not in (None, "", ":memory:"):
            path = Path(str(url.database).removeprefix("file:"))
            url = url.set(database=str(resolve_config_path(path, info)))
        self._parsed_url = url.set(drivername=_DRIVERS.get(url.drivername, url.drivername))
        self._base_directory = resolve_config_path(Path(), info)
        return self


class PostgresOptions(NamedTuple):
    """Driver arguments for PostgreSQL that also work through a connection pooler."""

    connect_args: dict[str, Any]
    search_path: str | None

    def set_search_path(self, execute: Callable[[str, tuple[str]], object]) -> None:
        """Apply the URL's `search_path` until the end of the current transaction."""
        if self.search_path is not None:
            execute("SELECT set_config('search_path', %s, true)", (self.search_path,))


def parse_postgres_options(url: URL) -> PostgresOptions:
    """Remove `search_path` from the `options` startup parameter, which PgBouncer rejects or ignores."""
    search_path, other_arguments = None, []
    for argument in _LIBPQ_ARGUMENT.findall(" ".join(url.normalized_query.get("options", ()))):
        if match := _SEARCH_PATH_ARGUMENT.fullmatch(argument):
            search_path = re.sub(r"(?s)\\(.)", r"\1", match[1])
        else:
            other_arguments.append(argument)
    # A prepared statement would remain on a pooled server connection, where its name collides with other clients'.
    return PostgresOptions({"options": " ".join(other_arguments) or None, "prepare_threshold": None}, search_path)
