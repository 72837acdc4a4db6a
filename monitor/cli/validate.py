"""`recall-monitor validate`."""

import sys
from pathlib import Path

import click

from monitor.cli import _options
from monitor.errors import MonitorError
from monitor.memory_tuning import configure_blas_and_malloc


@click.command("validate")
@_options.config_option
@_options.create_model_option()
def run_command(config_file: Path, model_name: str | None) -> None:
    """Check a config against its databases."""
    configure_blas_and_malloc()
    from monitor.config import load_config
    from monitor.formatting import escape_unprintable
    from monitor.notify.receivers import build_routes
    from monitor.onboarding.validation import validate_model
    from monitor.pipeline import open_source
    from monitor.time_utils import get_system_time

    config, exit_status = load_config(config_file), 0
    build_routes(config.notify)
    for name, model in config.select_models(model_name).items():
        try:
            with _options.show_read_progress() as progress, open_source(config, name) as database:
                lines = validate_model(database, model, get_system_time(), progress(name))
            click.echo("\n  ".join(map(escape_unprintable, [f"{name}: OK", *lines])))
        except MonitorError as error:
            click.echo(f"Error: {escape_unprintable(str(error))}", err=True)
            exit_status = max(exit_status, error.exit_status)
    sys.exit(exit_status)
