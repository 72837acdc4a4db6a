"""SIGTERM and SIGINT stop the process within 5 seconds, even if a thread hangs. SIGHUP requests a reload."""

import gc
import os
import signal
import threading
from collections.abc import Callable

# Policy: together they stay under the 5 seconds above.
_POLL_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 2.5
_FORCED_EXIT_DELAY_SECONDS = 0.5


class SignalHandler:
    """Create it before the slow imports, so that an early signal is neither lost nor fatal."""

    def __init__(self) -> None:
        self.stop_requested = threading.Event()
        self.reload_requested = threading.Event()
        self._pending_signals: list[int] = []  # a handler may interrupt another, so it takes no lock
        for name in ("SIGTERM", "SIGINT", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda number, _: self._pending_signals.append(number))

    def run_until_stopped(self, target: Callable[[], None]) -> None:
        """Run `target`, which should return once `stop_requested` is set. The process must exit after this call."""
        exceptions: list[BaseException] = []

        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                exceptions.append(error)

        thread = threading.Thread(target=run_target, name="main", daemon=True)
        thread.start()
        while thread.is_alive() and not self.stop_requested.is_set():
            thread.join(_POLL_SECONDS)
            while self._pending_signals:
                is_stop = self._pending_signals.pop() in (signal.SIGTERM, signal.SIGINT)
                (self.stop_requested if is_stop else self.reload_requested).set()
        self.stop_requested.set()
        thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        # Python would wait for a thread that hangs in a driver. Each write is a transaction, so a forced exit is safe.
        exit_timer = threading.Timer(
            _FORCED_EXIT_DELAY_SECONDS, os._exit, [getattr(exceptions[0], "exit_status", 1) if exceptions else 0]
        )
        exit_timer.daemon = True
        exit_timer.start()
        gc.freeze()  # skips the collections at interpreter exit, which were measured at 0.3 s
        if exceptions:
            raise exceptions[0]
