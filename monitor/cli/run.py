"""`recall-monitor run`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from monitor.cli import _options
from monitor.daemon.signals import SignalHandler
from monitor.memory_tuning import configure_blas_and_malloc

if TYPE_CHECKING:
    from monitor.config import Config


@click.command("run")
@_options.config_option
@_options.listen_option
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info", show_default=True
)
def run_command(config_file: Path, listen: str | None, log_level: str) -> None:
    """Run the daemon: gauges, the status page and alerts. SIGHUP reloads the config."""
    signals = SignalHandler()
    configure_blas_and_malloc()
    signals.run_until_stopped(lambda: run_daemon(config_file, listen, log_level, signals))


def run_daemon(config_file: Path, listen: str | None, log_level: str, signals: SignalHandler) -> None:
    """`listen` overrides `server.listen`, also after a reload."""
    from monitor.config import load_config
    from monitor.daemon.logs import configure_logging
    from monitor.daemon.service import Daemon
    from monitor.time_utils import get_system_time

    def read_config() -> "Config":
        config = load_config(config_file)
        server = config.server.model_copy(update={"listen": listen or config.server.listen})
        return config.model_copy(update={"server": server})

    configure_logging(log_level)
    Daemon(read_config, get_system_time).run(signals.stop_requested, signals.reload_requested)
