"""`recall-monitor demo`."""

import threading
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from monitor.cli import _options
from monitor.cli.run import run_daemon
from monitor.daemon.signals import SignalHandler
from monitor.memory_tuning import configure_blas_and_malloc


@click.command("demo")
@click.option("--once", is_flag=True, help="Print the report and exit. With --feed, write the history and exit.")
@_options.listen_option
@click.option("--feed", "url", metavar="URL", help="Only write the traffic, to this PostgreSQL or SQLite database.")
def run_command(once: bool, listen: str | None, url: str | None) -> None:
    """Monitor a simulated fraud model whose recall has collapsed."""
    if listen and (once or url):
        raise click.UsageError("--once and --feed start no HTTP server; omit --listen.")
    signals = SignalHandler()
    configure_blas_and_malloc()
    if url:
        signals.run_until_stopped(lambda: _run_feed(url, once, signals))
        return
    with TemporaryDirectory(prefix="recall-monitor-demo-", ignore_cleanup_errors=True) as directory:
        signals.run_until_stopped(lambda: _run_demo(Path(directory), once, listen, signals))


def _run_feed(url: str, once: bool, signals: SignalHandler) -> None:
    from monitor.daemon.logs import configure_logging
    from monitor.demo.feed import DemoFeed
    from monitor.time_utils import get_system_time

    configure_logging("info")
    feed = DemoFeed(url)
    feed.initialize_tables(get_system_time())
    click.echo("The demo's history is in demo_predictions and demo_outcomes.", err=True)
    if not once:
        feed.run_until_stopped(get_system_time, signals.stop_requested)


def _run_demo(directory: Path, once: bool, listen: str | None, signals: SignalHandler) -> None:
    from monitor.config import load_config
    from monitor.demo.feed import DemoFeed
    from monitor.pipeline import build_report
    from monitor.time_utils import get_system_time
    from monitor.views.text import render_report_text

    feed = DemoFeed(f"sqlite:///{directory / 'demo.db'}")
    feed.initialize_tables(get_system_time())
    config_file = directory / "config.yaml"
    template = resources.files("monitor.demo").joinpath("config.yaml").read_text("utf-8")
    config_file.write_text(template.replace("${DEMO_DATABASE_URL}", "sqlite:///demo.db"), "utf-8")
    config = load_config(config_file)
    click.echo(render_report_text(build_report(config, None, None, get_system_time)))
    if once:
        return
    click.echo(
        f"\nTraffic keeps flowing: see http://{listen or config.server.listen}/ and /metrics. Ctrl-C stops.\n"
        f"The config is {config_file}",
        err=True,
    )
    threading.Thread(target=feed.run_until_stopped, args=(get_system_time, signals.stop_requested), daemon=True).start()
    run_daemon(config_file, listen, "warning", signals)
