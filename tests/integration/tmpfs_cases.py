"""Cases that mount a tmpfs. test_full_tmpfs.py runs them in a private mount namespace."""

import errno
import itertools
import os
import shutil
import subprocess
from contextlib import contextmanager

import psycopg
import pytest

from monitor.config.daemon import State
from monitor.errors import StateError
from monitor.state.store import StateStore, load_read_only
from tests.state.contract import CHANGED_COUNTS, COUNTS, FIRING_STATE, save_model
from tests.state.unwritable_contract import FullDiskContract
from tests.support.alerting import NOW, make_alert_state, make_sync_result
from tests.support.stores import assert_same_counts


class TestFullTmpfs(FullDiskContract):
    @pytest.fixture
    def mount_point(self, tmp_path):
        (path := tmp_path / "tmpfs").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m,nr_inodes=32", "tmpfs", path], check=True)
        yield path
        subprocess.run(["umount", "--lazy", path], check=True)

    @pytest.fixture
    def state_directory(self, mount_point):
        (path := mount_point / "state").mkdir()
        return path

    @pytest.fixture
    def state(self, state_directory):
        return State(url=f"sqlite:///{state_directory}/state.db")

    @pytest.fixture(params=["blocks", "blocks and inodes"])
    def reject_writes(self, request, mount_point):
        @contextmanager
        def fill_disk():
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                (mount_point / "filler").write_bytes(bytes(32 << 20))
            if "inodes" in request.param:
                with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                    for index in itertools.count():
                        (mount_point / f"filler{index}").touch()
            yield
            for path in mount_point.glob("filler*"):
                path.unlink()

        return fill_disk


@pytest.mark.parametrize("has_tables", [False, True])
def test_postgres_with_a_full_tablespace(postgres, has_tables):
    name = f"full_{has_tables}".lower()
    (path := postgres.directory / name).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "tmpfs", path], check=True)
    try:
        shutil.chown(path, postgres.directory.owner())
        with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE TABLESPACE {name} LOCATION '{path}'")
            connection.execute(f"CREATE DATABASE {name} TABLESPACE {name}")
        state = State(url=postgres.get_url(name))
        assert load_read_only(state, "fraud") is None
        if has_tables:
            with StateStore(state) as store:
                save_model(store, make_alert_state(0), make_sync_result(CHANGED_COUNTS, rebuilt=True))
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (path / "filler").write_bytes(bytes(32 << 20))
        with StateStore(state) as store:
            assert (store.load_model("fraud") is not None) == has_tables
            with pytest.raises(StateError, match="No space left"):
                save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True))
            assert store.load_model("fraud").alerts == FIRING_STATE
            (path / "filler").unlink()
            store.run_maintenance(NOW)
        assert_same_counts(load_read_only(state, "fraud").counts, COUNTS)
        with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
