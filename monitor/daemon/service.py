"""The daemon: starts its components, applies config reloads, and shuts them down."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta

from monitor.alerts.state import AlertState
from monitor.config import Config
from monitor.counts.day_cache import enlarge_cache_for_ticks
from monitor.daemon.logs import register_secrets
from monitor.daemon.routes import create_application
from monitor.daemon.scheduler import ConcurrencyLimiter, JobScheduler
from monitor.daemon.server import HttpServer, load_tls_context
from monitor.daemon.worker import ModelWorker, StateWriter
from monitor.errors import ConfigError, MonitorError
from monitor.notify.notifier import Notifier
from monitor.results import Snapshot
from monitor.state.store import StateStore
from monitor.time_utils import Clock
from monitor.views.prometheus import RenderedSeries
from monitor.views.prometheus.daemon_metrics import DaemonHealth

log = logging.getLogger(__name__)

_AUDIT_INTERVAL = timedelta(seconds=5)  # Policy: how often a worker checks whether an audit step is scheduled
_MAINTENANCE_INTERVAL = timedelta(seconds=10)  # Policy: how often failed writes are retried
_CANCEL_TIMEOUT_SECONDS = 1  # Policy: the query cancellations' part of the shutdown timeout
_POLL_SECONDS = 0.2  # Policy: the longest delay before a reload request is noticed


class Daemon:
    def __init__(self, read_config: Callable[[], Config], clock: Clock) -> None:
        self._read_config, self.clock = read_config, clock
        self.config = read_config()
        self.ready = threading.Event()
        self._limiter = ConcurrencyLimiter()
        self._workers: dict[str, ModelWorker] = {}  # replaced atomically, so that requests need no lock
        self._job_removers: list[Callable[[], None]] = []
        self._config_loaded_at, self._is_reload_successful = clock(), True

    def run(self, stop_requested: threading.Event, reload_requested: threading.Event) -> None:
        register_secrets(self.config)
        enlarge_cache_for_ticks()
        with ExitStack() as stack:
            store = stack.enter_context(StateStore(self.config.state))
            self._http_server = HttpServer(self.config.server, create_application(self))
            stack.callback(self._http_server.stop)
            notifier = Notifier(store, self.config, self.clock)
            stack.callback(notifier.close)
            self._state_writer = StateWriter(store, notifier, self.clock)
            self._state_writer.run_maintenance()  # so that the first scrape reports an unwritable store
            self._workers = self._build_workers(self.config)
            self.ready.set()

            stack.callback(self._stop_workers)
            self._scheduler = JobScheduler()
            stack.callback(self._scheduler.stop)
            self._scheduler.add_job("maintenance", self._state_writer.run_maintenance, _MAINTENANCE_INTERVAL, phase=0)
            self._schedule_workers(changed_names=set(self._workers))
            log.info("started", extra={"url": self.config.server.base_url, "models": len(self._workers)})
            while not stop_requested.wait(_POLL_SECONDS):
                self._scheduler.reschedule_after_clock_jump()
                if reload_requested.is_set():
                    reload_requested.clear()
                    self._reload_config()
        log.info("stopped")

    def get_snapshots(self) -> list[Snapshot]:
        return [worker.snapshot for worker in self._workers.values()]

    def get_rendered_series(self) -> list[RenderedSeries]:
        return [worker.rendered_series for worker in self._workers.values()]

    def get_health(self) -> DaemonHealth:
        return DaemonHealth(
            models={name: worker.get_health() for name, worker in self._workers.items()},
            receivers={status.name: status for status in self._state_writer.notifier.get_receiver_statuses()},
            status_page_url=self.config.server.base_url,
            is_reload_successful=self._is_reload_successful,
            config_load_time=self._config_loaded_at,
            is_state_store_up=self._state_writer.last_error is None,
            state_error_count=self._state_writer.error_count,
        )

    def _reload_config(self) -> None:
        try:
            config = self._read_config()
            if config.state != self.config.state or config.server.listen != self.config.server.listen:
                raise ConfigError("A change to `state` or `server.listen` needs a restart.")
            tls_context = load_tls_context(config.server)
            workers = self._build_workers(config)
            self._state_writer.notifier.apply_config(config)
        except Exception as error:
            self._is_reload_successful = False
            log.error(
                "reload failed; the old config stays",
                extra={"error": str(error)},
                exc_info=not isinstance(error, MonitorError),
            )
            return
        # Nothing below can fail, so a reload is atomic.
        register_secrets(config)
        for name in self._workers.keys() - workers.keys():
            self._workers[name].stop()
        self._http_server.set_tls_context(tls_context)
        changed_names = {
            name for name, worker in workers.items() if worker.apply_config(config) or name not in self._workers
        }
        self.config, self._workers = config, workers
        self._schedule_workers(changed_names)
        self._config_loaded_at, self._is_reload_successful = self.clock(), True
        log.info("reloaded", extra={"models": len(workers), "changed": sorted(changed_names)})

    def _build_workers(self, config: Config) -> dict[str, ModelWorker]:
        workers = dict(self._workers)
        if added_names := config.models.keys() - workers.keys():
            stored_alerts = {name: alerts for name, (alerts, _) in self._state_writer.store.load_alert_states().items()}
            for name in added_names:
                alerts = stored_alerts.get(name, AlertState())
                workers[name] = ModelWorker(name, config, alerts, self._state_writer, self._limiter, self.clock)
        return {name: workers[name] for name in config.models}

    def _schedule_workers(self, changed_names: set[str]) -> None:
        """Distribute the models evenly over their intervals. Those in `changed_names` also tick immediately."""
        while self._job_removers:
            self._job_removers.pop()()
        for index, (name, worker) in enumerate(self._workers.items()):
            interval, phase = self.config.get_tick_interval(self.config.models[name]), index / len(self._workers)
            audit_interval = min(interval, _AUDIT_INTERVAL)
            self._job_removers += [
                self._scheduler.add_job(f"tick {name}", worker.run_tick, interval, phase),
                # Offset by half an interval from the tick, which would otherwise always hold the worker's lock.
                self._scheduler.add_job(
                    f"audit {name}", worker.run_audit, audit_interval, phase * (interval / audit_interval) + 0.5
                ),
            ]
            if name in changed_names:
                threading.Thread(target=worker.run_tick, name="tick", daemon=True).start()

    def _stop_workers(self) -> None:
        deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
        for cancel_thread in [worker.stop() for worker in self._workers.values()]:
            cancel_thread.join(max(0, deadline - time.monotonic()))
