"""`recall-monitor rebaseline`."""

from datetime import datetime
from pathlib import Path

import click

from monitor.cli import _options


@click.command("rebaseline")
@_options.config_option
@_options.create_model_option(required=True)
@_options.create_time_option("--from", "start", "The first day of the new normal.", required=True)
@_options.create_time_option("--to", "end", "Its end, which is left out.", required=True)
def run_command(config_file: Path, model_name: str, start: datetime, end: datetime) -> None:
    """Accept a period as the new normal."""
    from monitor.config import load_config
    from monitor.formatting import format_count, format_name, format_number, format_period
    from monitor.pipeline import run_rebaseline
    from monitor.time_utils import get_system_time

    with _options.show_read_progress() as progress:
        result = run_rebaseline(
            load_config(config_file), model_name, start, end, get_system_time(), progress(model_name)
        )
    click.echo(f"The reference of {format_name(model_name)} is now {format_period(result.period)}.")
    for name, (true_positive_count, positive_count) in result.positive_counts.items():
        click.echo(
            f"  {format_name(name)}: {format_number(true_positive_count)} of "
            f"{format_count(positive_count, 'known case')} caught"
        )
    click.echo("The daemon follows at its next evaluation, and closes the alerts that rested on the old reference.")
