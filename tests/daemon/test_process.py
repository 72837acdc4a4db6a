"""The daemon as a subprocess, on SQLite."""

import resource
import socket
from contextlib import ExitStack

from monitor.config.daemon import parse_listen_address
from tests.support.daemon import COLLAPSED_DAY, DaemonProcess, StreamTables, get_day_time, write_config
from tests.support.servers import wait_until


def test_more_idle_connections_than_file_descriptors_stop_neither_ticks_nor_sigterm(tmp_path, sqlite):
    StreamTables(sqlite.url).write_until(get_day_time(COLLAPSED_DAY))
    config = write_config(tmp_path, sqlite.url)
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))}
    with (
        DaemonProcess(tmp_path, "run", "-c", config, now=get_day_time(COLLAPSED_DAY), **options) as daemon,
        ExitStack() as connections,
    ):
        wait_until(lambda: "RecallCollapse" in daemon.get_firing_names())
        for _ in range(500):
            connections.enter_context(socket.create_connection(parse_listen_address(daemon.address)))
        daemon.wait_for_ticks()
        assert daemon.get_gauge("figures_fresh") == 1
        assert daemon.stop() == 0
    assert not [line for line in daemon.read_logs() if line["level"] == "error"]
