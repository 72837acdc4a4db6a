"""The command table, error handling and startup cost."""

import json
import pkgutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monitor import cli
from monitor.cli import _options, main

RELEASED_COMMANDS = [
    "backtest",
    "demo",
    "init",
    "rebaseline",
    "remedies",
    "report",
    "run",
    "schema",
    "test-alert",
    "validate",
]


def test_every_command_module_is_in_the_table_under_its_released_name():
    module_names = [module.name for module in pkgutil.iter_modules(cli.__path__) if not module.name.startswith("_")]
    assert sorted(main.commands) == sorted(name.replace("_", "-") for name in module_names) == RELEASED_COMMANDS


@pytest.mark.parametrize("name", RELEASED_COMMANDS)
def test_each_command_has_help(name):
    result = CliRunner().invoke(main, [name, "-h"])
    assert result.exit_code == 0 and f"main {name} [OPTIONS]" in result.stdout


@pytest.mark.parametrize("name", ["backtest", "report", "test-alert", "validate"])
def test_a_missing_config_is_an_error_message_with_status_2(tmp_path, name):
    result = CliRunner().invoke(main, [name, "-c", str(tmp_path / "missing.yaml")], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: ") and "missing.yaml" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["_options"], "No such command"),
        (["run", "-c", "config.yaml", "--listen", "localhost"], "Invalid value for '--listen'"),
        (["demo", "--once", "--listen", "127.0.0.1:9788"], "omit --listen"),
    ],
)
def test_usage_errors_have_status_2(arguments, expected):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and expected in result.stderr


def test_schema_prints_json():
    assert "models" in json.loads(CliRunner().invoke(main, ["schema"]).stdout)["properties"]


@pytest.mark.parametrize(("delay_seconds", "expected"), [(0, "Reading fraud: 25%\n"), (600, "")])
def test_progress_is_printed_only_after_the_delay(monkeypatch, capsys, delay_seconds, expected):
    monkeypatch.setattr(_options, "_PROGRESS_DELAY_SECONDS", delay_seconds)
    with _options.show_read_progress() as create_callback:
        create_callback("fraud")(0.25)
    assert capsys.readouterr() == ("", expected)


@pytest.mark.parametrize(
    ("imports", "blocked_modules"),
    [
        ("monitor.cli", ["aiohttp", "numpy", "pydantic", "scipy"]),
        ("monitor.cli, monitor.pipeline", ["aiohttp", "scipy"]),
    ],
)
def test_help_and_the_pipeline_import_no_library_that_they_do_not_need(imports, blocked_modules):
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import {imports}; monitor.cli.main()"
    result = subprocess.run([sys.executable, "-c", script, "--help"], check=True, capture_output=True, text=True)
    assert all(name in result.stdout for name in RELEASED_COMMANDS)
