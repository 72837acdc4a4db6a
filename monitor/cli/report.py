"""`recall-monitor report`."""

import sys
from datetime import datetime
from pathlib import Path

import click

from monitor.cli import _options
from monitor.memory_tuning import configure_blas_and_malloc

ALERT_FIRING_EXIT_STATUS = 3  # Policy: 1 and 2 are the statuses of errors


@click.command("report")
@_options.config_option
@_options.create_time_option("--at", "at", "Report as of this past time, rounded down to the hour.")
@_options.create_model_option()
@_options.create_format_option("text", "json", "html")
@click.option("--fail-on-alert", is_flag=True, help="Exit with status 3 if an alert is firing.")
def run_command(
    config_file: Path, at: datetime | None, model_name: str | None, output_format: str, fail_on_alert: bool
) -> None:
    """Print one exact evaluation."""
    configure_blas_and_malloc()
    from monitor.config import load_config
    from monitor.pipeline import build_report
    from monitor.time_utils import floor_to_hour, get_system_time, hour_to_datetime

    now = get_system_time()
    with _options.show_read_progress() as progress:
        snapshots = build_report(load_config(config_file), model_name, at, lambda: now, progress)
    report_time = hour_to_datetime(floor_to_hour(at)) if at else now
    if output_format == "json":
        from monitor.views.json import render_report_json

        click.echo(render_report_json(report_time, snapshots))
    elif output_format == "html":
        from monitor.views.html import render_status_page

        click.echo(render_status_page(snapshots, report_time, live=False))
    else:
        from monitor.views.text import render_report_text

        click.echo(render_report_text(snapshots))
    if fail_on_alert and any(snapshot.firing_alerts for snapshot in snapshots):
        sys.exit(ALERT_FIRING_EXIT_STATUS)
