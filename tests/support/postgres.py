"""Temporary PostgreSQL and PgBouncer servers on 127.0.0.1."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from tests.support.servers import find_free_port, find_program, wait_until


class Postgres:
    def __init__(self, *settings):
        directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self.bin_directory = Path(find_program("initdb", *directories)).parent
        self.directory = Path(tempfile.mkdtemp(prefix="recall-monitor-postgres-"))
        self.user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
        if self.user:
            shutil.chown(self.directory, self.user)
        self.port = find_free_port()
        self.settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "fsync=off", *settings]
        self.settings.append(f"unix_socket_directories={self.directory}")
        self.database_numbers = itertools.count()

    def __enter__(self):
        self._run_program("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = " ".join(f"-c {setting}" for setting in self.settings)
        self._run_program("pg_ctl", "start", "-w", "-l", self.directory / "log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "-w", "-m", "fast")

    def get_url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def create_database(self, options=""):
        """Create an empty database and return its URL."""
        name = f"test_{next(self.database_numbers)}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.get_url(name)

    def _run_program(self, name, *arguments):
        command = [self.bin_directory / name, "-D", self.directory / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.directory, check=True, capture_output=True)


@contextmanager
def run_pgbouncer(postgres, pool_mode, pool_size=5):
    """Yield a function that converts a URL of `postgres` to the URL of the same database through PgBouncer."""
    port = find_free_port()
    config_path = postgres.directory / f"pgbouncer-{port}.ini"
    config_path.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        f"pool_mode = {pool_mode}\ndefault_pool_size = {pool_size}\nserver_round_robin = 1\n"
    )

    def convert_url(url):
        return make_url(url).set(port=port).render_as_string(hide_password=False)

    with subprocess.Popen([find_program("pgbouncer"), "--quiet", config_path], user=postgres.user) as process:
        try:
            wait_until(lambda: psycopg.connect(convert_url(postgres.get_url()))).close()
            yield convert_url
        finally:
            process.kill()
