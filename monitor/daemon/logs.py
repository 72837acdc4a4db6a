"""Logs one JSON object per line, on standard error, with the config's secrets masked."""

import json
import logging
from datetime import UTC, datetime

from monitor.config import Config

_STANDARD_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def mask_secrets(config: Config, text: str) -> str:
    """Replace passwords and receiver URLs in `text`, such as the message of an unexpected exception."""
    for database in (*config.sources.values(), config.state):
        text = database.redact_secrets(text)
    for _, _, receiver in config.notify.receivers:
        text = text.replace(receiver.url.get_secret_value(), "***")
    return text


class JsonLineFormatter(logging.Formatter):
    """Each key of a log call's `extra` becomes a JSON field."""

    config: Config | None = None

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time.replace("+00:00", "Z"), "level": record.levelname.lower(), "message": record.getMessage()}
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD_RECORD_ATTRIBUTES}
        if record.exc_info:
            line["error"] = self._mask_secrets(self.formatException(record.exc_info))
        if not record.name.startswith("monitor."):
            line |= {"message": self._mask_secrets(line["message"]), "logger": record.name}
        return json.dumps(line, default=str)

    def _mask_secrets(self, text: str) -> str:
        return mask_secrets(self.config, text) if self.config else text


_FORMATTER = JsonLineFormatter()


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATTER)
    # Below the ERROR level, libraries log the URLs that they call.
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)  # it logs a lost connection as a traceback
    for name in ("monitor", "py.warnings"):
        logging.getLogger(name).setLevel(level.upper())


def register_secrets(config: Config) -> None:
    _FORMATTER.config = config
