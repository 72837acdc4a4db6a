"""`recall-monitor backtest`."""

from datetime import datetime
from pathlib import Path

import click

from monitor.cli import _options
from monitor.memory_tuning import configure_blas_and_malloc


@click.command("backtest")
@_options.config_option
@_options.create_time_option("--from", "start", "List alerts from this time on. Default: the first prediction.")
@_options.create_time_option("--to", "end", "Stop here. Default: the last prediction or outcome.")
@_options.create_model_option()
@_options.create_format_option("text", "json", "html")
def run_command(
    config_file: Path,
    start: datetime | None,
    end: datetime | None,
    model_name: str | None,
    output_format: str,
) -> None:
    """Replay history and list the alerts that would have fired."""
    if start and end and end <= start:
        raise click.UsageError("--to must be later than --from.")

    configure_blas_and_malloc()
    from monitor.config import load_config
    from monitor.pipeline import run_backtest
    from monitor.time_utils import get_system_time

    with _options.show_read_progress() as progress:
        snapshots = run_backtest(load_config(config_file), model_name, start, end, progress=progress)
    if output_format == "json":
        from monitor.views.json import render_backtest_json

        click.echo(render_backtest_json(snapshots))
    elif output_format == "html":
        from monitor.views.html import render_backtest_page

        click.echo(render_backtest_page(snapshots, get_system_time()))
    else:
        from monitor.views.text import render_backtest_text

        click.echo(render_backtest_text(snapshots))
