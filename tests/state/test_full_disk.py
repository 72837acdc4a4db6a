"""A full disk, simulated without privileges by a file size limit of 0."""

import resource
import tracemalloc
from contextlib import closing, contextmanager, suppress

import pytest

from monitor.config.daemon import State
from monitor.daemon.worker import StateWriter
from monitor.errors import StateError
from monitor.notify.notifier import Notifier
from monitor.pipeline import commit_model
from monitor.state.store import OutboxMessage, StateStore
from tests.state.contract import COUNTS, FIRING_STATE, save_model
from tests.state.unwritable_contract import FullDiskContract
from tests.support.alerting import NOW, make_alert_state, make_sync_result, write_and_load_config


@contextmanager
def limit_file_size(byte_count=0):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path


@pytest.fixture
def state(state_directory):
    return State(url=f"sqlite:///{state_directory}/state.db")


class TestFileSizeLimit(FullDiskContract):
    @pytest.fixture
    def reject_writes(self):
        return limit_file_size


def test_delivered_messages_use_no_memory_while_writes_fail(state):
    with StateStore(state) as store:
        save_model(store, FIRING_STATE, messages=[OutboxMessage(number, "key", "{}") for number in (1, 2, 3)])
        tracemalloc.start()
        try:
            with limit_file_size():
                for number in [1, *range(3, 20_000)]:
                    store.finish_messages([number])
                    if number % 1000 == 0:
                        with suppress(StateError):
                            store.commit()
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/state/store.py")])
        finally:
            tracemalloc.stop()
        assert sum(trace.size for trace in snapshot.traces) < 20_000
        store.run_maintenance(NOW)
        assert store.load_messages() == [OutboxMessage(2, "key", "{}")]


def test_failure_is_reported_until_every_model_is_written(tmp_path, caplog):
    config = write_and_load_config(tmp_path, models=("large", "small"))
    with StateStore(config.state) as store, closing(Notifier(store, config)) as notifier:
        writer = StateWriter(store, notifier, lambda: NOW)

        def commit(name, *sync_results):
            with writer.guard_write(name):
                commit_model(notifier, name, make_alert_state(0), sync_results)

        with limit_file_size():
            for _ in range(3):
                commit("large", make_sync_result(COUNTS, rebuilt=True))
        commit("small")
        assert writer.last_error and writer.error_count == 3
        commit("large")
        assert writer.last_error is None
    assert caplog.messages.count("the state store failed") == 1


def test_stores_in_one_directory_have_separate_locks(state, tmp_path):
    with StateStore(state), StateStore(State(url=f"sqlite:///{tmp_path}/other.db")) as other:
        assert other.load_model("fraud") is None
