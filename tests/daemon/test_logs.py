import json
import logging

from monitor.config import load_config
from monitor.daemon.logs import JsonLineFormatter
from tests.support.daemon import write_config


def test_a_line_is_json_with_its_fields_and_no_secret(tmp_path):
    webhook_url = "https://hooks.example/T0KEN"
    path = write_config(tmp_path, "postgresql://me:hunter2@db/x", notify={"webhook": {"url": webhook_url}})
    formatter = JsonLineFormatter()
    formatter.config = load_config(path)
    error = ValueError(f"me:hunter2 at {webhook_url}")
    record = logging.makeLogRecord(
        {"name": "library", "levelname": "ERROR", "msg": f"to\n{webhook_url}", "created": 1.5, "model": 'a"\x1b'}
    )
    record.exc_info = (ValueError, error, None)
    line = formatter.format(record)
    assert line.isprintable()
    assert json.loads(line) == {
        "time": "1970-01-01T00:00:01.500Z",
        "level": "error",
        "message": "to\n***",
        "model": 'a"\x1b',
        "error": "ValueError: me:*** at ***",
        "logger": "library",
    }
