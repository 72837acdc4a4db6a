"""The command line. Each command is one module, which defers its heavy imports until the command runs."""

import sys

import click

from monitor.cli import backtest, demo, init, rebaseline, remedies, report, run, schema, test_alert, validate
from monitor.errors import MonitorError

_COMMANDS = (
    backtest.run_command,
    demo.run_command,
    init.run_command,
    rebaseline.run_command,
    remedies.run_command,
    report.run_command,
    run.run_command,
    schema.run_command,
    test_alert.run_command,
    validate.run_command,
)


class _ErrorHandlingGroup(click.Group):
    """Prints a MonitorError without a traceback, and exits with its status."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except MonitorError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(error.exit_status)


@click.group(cls=_ErrorHandlingGroup, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="recall-monitor")
def main() -> None:
    """Page when a live classifier stops catching its rare class, and say why."""
