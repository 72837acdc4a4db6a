import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import apscheduler.schedulers.base
import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitor.time_utils
from monitor.daemon.scheduler import ConcurrencyLimiter, JobScheduler, PhasedIntervalTrigger
from tests.support.servers import wait_until

SHORT_INTERVAL = timedelta(milliseconds=20)


@pytest.fixture
def scheduler():
    scheduler = JobScheduler()
    yield scheduler
    scheduler.stop()


@given(st.integers(1, 10**7), st.floats(0, 20), st.integers(0, 10**10))
def test_fire_times_are_in_the_future_and_one_interval_apart(milliseconds, phase, seconds):
    interval, now = timedelta(milliseconds=milliseconds), datetime.fromtimestamp(seconds, UTC)
    trigger = PhasedIntervalTrigger(interval, phase)
    first = trigger.get_next_fire_time(now - timedelta(days=365), now)
    assert now < first <= now + interval
    assert trigger.get_next_fire_time(first, first) == first + interval


def test_phases_spread_jobs_over_the_interval():
    now = datetime(2026, 1, 1, 0, 0, 59, tzinfo=UTC)
    times = [PhasedIntervalTrigger(timedelta(minutes=1), index / 4).get_next_fire_time(None, now) for index in range(4)]
    assert [time.second for time in times] == [0, 15, 30, 45]


def test_hung_jobs_delay_no_other_and_do_not_accumulate(scheduler):
    release, runs, started = threading.Event(), threading.Semaphore(0), []
    try:
        for index in range(30):
            scheduler.add_job(f"hung {index}", lambda i=index: (started.append(i), release.wait()), SHORT_INTERVAL, 0)
        scheduler.add_job("healthy", runs.release, SHORT_INTERVAL, 0)
        assert all(runs.acquire(timeout=10) for _ in range(5))
        assert len(started) == len(set(started)) > 10
    finally:
        release.set()


@pytest.mark.parametrize("days", [-365, 365])
def test_jobs_continue_after_the_clock_jumps(scheduler, monkeypatch, days):
    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.now(tz) + timedelta(days=days)

    runs = threading.Semaphore(0)
    scheduler.add_job("job", runs.release, SHORT_INTERVAL, 0)
    assert runs.acquire(timeout=10)
    for module in (monitor.time_utils, apscheduler.schedulers.base):
        monkeypatch.setattr(module, "datetime", ShiftedDatetime)
    scheduler.reschedule_after_clock_jump()
    assert all(runs.acquire(timeout=10) for _ in range(10))


def acquire_in_thread(limiter, *arguments):
    """Return an event that is set once the thread has its lease."""
    acquired = threading.Event()

    def acquire_lease():
        with limiter.acquire_lease(*arguments):
            acquired.set()

    threading.Thread(target=acquire_lease, daemon=True).start()
    return acquired


def get_blocked_sources(limiter):
    """A queued thread releases the condition only to wait, so every lease seen here has been refused."""
    with limiter._condition:
        return [lease.source_name for lease in limiter._waiting]


def test_a_source_at_its_limit_blocks_while_another_proceeds():
    limiter = ConcurrencyLimiter(base_lease_seconds=600)
    with limiter.acquire_lease("a"), limiter.acquire_lease("a"):
        third = acquire_in_thread(limiter, "a")
        wait_until(lambda: get_blocked_sources(limiter) == ["a"])
        assert acquire_in_thread(limiter, "b").wait(10)
        assert get_blocked_sources(limiter) == ["a"] and not third.is_set()
    assert third.wait(10)


def test_the_lease_count_is_limited_across_sources():
    limiter = ConcurrencyLimiter(base_lease_seconds=600)
    with limiter.acquire_lease("a"), limiter.acquire_lease("b"), limiter.acquire_lease("c"):
        fourth = acquire_in_thread(limiter, "d")
        wait_until(lambda: get_blocked_sources(limiter) == ["d"])
        assert not fourth.is_set()
    assert fourth.wait(10)


def test_a_lease_is_granted_after_the_timeout():
    limiter = ConcurrencyLimiter(base_lease_seconds=600)
    with limiter.acquire_lease("a"), limiter.acquire_lease("a"):
        assert acquire_in_thread(limiter, "a", 0.01).wait(10)


def test_leases_that_are_never_released_expire():
    limiter = ConcurrencyLimiter(base_lease_seconds=0.005)
    with ExitStack() as leases:
        for _ in range(5):
            leases.enter_context(limiter.acquire_lease("a"))
        assert acquire_in_thread(limiter, "a").wait(10)
