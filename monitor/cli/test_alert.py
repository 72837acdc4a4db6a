"""`recall-monitor test-alert`."""

from pathlib import Path

import click

from monitor.cli import _options
from monitor.errors import MonitorError


@click.command("test-alert")
@_options.config_option
@click.option("--model", "model_name", metavar="NAME", help="Use this model's labels.  [default: the first]")
@click.option("--severity", type=click.Choice(["critical", "warning"]), default="critical", show_default=True)
@click.option("--receiver", metavar="NAME", help="Only this receiver, such as webhook-1.")
def run_command(config_file: Path, model_name: str | None, severity: str, receiver: str | None) -> None:
    """Send a test alert to every receiver, and say which took it."""
    from monitor.config import load_config
    from monitor.notify.receivers import send_test_alert
    from monitor.time_utils import get_system_time

    results = send_test_alert(load_config(config_file), model_name, severity, receiver, get_system_time())
    for result in results:
        click.echo(f"{result.receiver}: {result.description}")
    if failed_names := [result.receiver for result in results if result.has_failed]:
        raise MonitorError(f"The test alert did not reach {', '.join(failed_names)}.")
