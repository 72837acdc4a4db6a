"""Schedules the periodic jobs, and limits how many backfills and computations run concurrently."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from monitor.time_utils import EPOCH, get_system_time

log = logging.getLogger(__name__)

_MIN_CLOCK_JUMP_SECONDS = 1  # Policy: smaller changes are treated as drift
_MAX_THREAD_COUNT = 10_000  # Policy: threads start on demand, so a job never queues behind hung ones
# Policy: these bound the memory use of concurrent backfills, and their load on each source.
_MAX_LEASE_COUNT = 3
_MAX_LEASES_PER_SOURCE = 2
_MAX_LEASE_DOUBLINGS = 5
_COMPUTE_LOCK_TIMEOUT_SECONDS = 30  # Policy: after it, a computation runs without the lock


class PhasedIntervalTrigger(BaseTrigger):  # type: ignore[misc]
    """Fires once per `interval`, at an offset of `phase * interval`.

    The next time depends only on the clock, so a forward jump leaves no backlog and preserves the phases.
    """

    def __init__(self, interval: timedelta, phase: float) -> None:
        self._interval, self._origin = interval, EPOCH + interval * phase

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + self._interval - (now - self._origin) % self._interval


class JobScheduler:
    def __init__(self) -> None:
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            executors={"default": ThreadPoolExecutor(_MAX_THREAD_COUNT)},
            job_defaults={"misfire_grace_time": None, "coalesce": True, "max_instances": 1},
        )
        self._clock_offset = _get_clock_offset()
        self._scheduler.start()

    def add_job(self, name: str, job: Callable[[], None], interval: timedelta, phase: float) -> Callable[[], None]:
        """Run `job` periodically, with at most one active run. Return a function that removes it."""
        remove: Callable[[], None] = self._scheduler.add_job(
            job, PhasedIntervalTrigger(interval, phase), id=name
        ).remove
        return remove

    def reschedule_after_clock_jump(self) -> None:
        """Must be polled: after a backward clock jump, APScheduler would sleep for the length of the jump."""
        previous_offset, self._clock_offset = self._clock_offset, _get_clock_offset()
        if abs(self._clock_offset - previous_offset) > _MIN_CLOCK_JUMP_SECONDS:
            log.warning("the clock jumped", extra={"seconds": round(self._clock_offset - previous_offset)})
            for job in self._scheduler.get_jobs():
                job.reschedule(job.trigger)

    def stop(self) -> None:
        self._scheduler.shutdown(wait=False)


@dataclass(eq=False)
class _Lease:
    source_name: str
    expires_at: float = 0.0


class ConcurrencyLimiter:
    """A FIFO semaphore with expiring leases, so that a hung model blocks no other.

    A lease expires after `base_lease_seconds * 2**min(running, _MAX_LEASE_DOUBLINGS)`, where `running` includes expired
    leases. The doubling prevents slow backfills from accumulating.
    """

    def __init__(self, base_lease_seconds: float = 2) -> None:
        self._base_lease_seconds = base_lease_seconds
        self._condition = threading.Condition()
        self._compute_lock = threading.Lock()
        self._waiting: list[_Lease] = []
        self._running: list[_Lease] = []

    @contextmanager
    def acquire_lease(self, source_name: str, timeout_seconds: float = math.inf) -> Iterator[None]:
        """Block until a lease is available. After `timeout_seconds`, proceed regardless of the limits."""
        lease, deadline = _Lease(source_name), time.monotonic() + timeout_seconds
        with self._condition:
            self._waiting.append(lease)
            while self._select_next_lease() is not lease and time.monotonic() < deadline:
                self._condition.wait(min(self._base_lease_seconds / 2, deadline - time.monotonic()))
            lease.expires_at = time.monotonic() + self._base_lease_seconds * 2 ** min(
                len(self._running), _MAX_LEASE_DOUBLINGS
            )
            self._waiting.remove(lease)
            self._running.append(lease)
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._running.remove(lease)
                self._condition.notify_all()

    @contextmanager
    def acquire_compute_lock(self) -> Iterator[None]:
        """Serialize CPU-bound work: under the GIL, concurrency would only add memory use and starve the HTTP server."""
        is_acquired = self._compute_lock.acquire(timeout=_COMPUTE_LOCK_TIMEOUT_SECONDS)
        try:
            yield
        finally:
            if is_acquired:
                self._compute_lock.release()

    def _select_next_lease(self) -> _Lease | None:
        active_sources = [lease.source_name for lease in self._running if time.monotonic() < lease.expires_at]
        if len(active_sources) >= _MAX_LEASE_COUNT:
            return None
        return next(
            (lease for lease in self._waiting if active_sources.count(lease.source_name) < _MAX_LEASES_PER_SOURCE), None
        )


def _get_clock_offset() -> float:
    return get_system_time().timestamp() - time.monotonic()
