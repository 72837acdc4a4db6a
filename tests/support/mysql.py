"""A temporary MariaDB or MySQL server on 127.0.0.1."""

import itertools
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from getpass import getuser
from pathlib import Path

from tests.support.servers import TOOLS, find_free_port, find_program, wait_until
from tests.support.stores import Store


class MySQLStore(Store):
    types = {"TIMESTAMP": "DATETIME(6)", "TIMESTAMPTZ": "TIMESTAMP(6) NULL", "REAL": "FLOAT"}

    def format_value(self, value, sql_type):
        is_instant = sql_type.startswith("TIMESTAMP") and isinstance(value, str)
        if is_instant:
            return f"CONVERT_TZ('{value.removesuffix('+00:00')}', '+00:00', @@time_zone)"
        return super().format_value(value, sql_type)


@contextmanager
def run_mysql_server(engine, *server_options):
    """Yield a function that creates a store in a new database. `engine` is `mariadb` or `mysql`."""
    if engine == "mariadb":
        server, install_command = (
            find_program("mariadbd"),
            [find_program("mariadb-install-db"), "--no-defaults", "--skip-test-db"],
        )
        install_command.append("--auth-root-authentication-method=normal")
        options = []
    else:
        server = find_program(str(TOOLS / "mysql/bin/mysqld"))
        install_command, options = (
            [server, "--no-defaults", "--initialize-insecure"],
            ["--mysqlx=OFF", "--skip-log-bin"],
        )
    directory, port = Path(tempfile.mkdtemp(prefix="recall-monitor-mysql-")), find_free_port()
    common_options = [f"--datadir={directory}/data", f"--user={getuser()}", "--innodb-flush-log-at-trx-commit=0"]
    subprocess.run([*install_command, *common_options], check=True, capture_output=True)
    options += [
        "--bind-address=127.0.0.1",
        f"--port={port}",
        f"--socket={directory}/socket",
        "--default-time-zone=+09:00",
    ]
    options += ["--character-set-server=utf8mb4", *server_options]
    process = subprocess.Popen([server, "--no-defaults", *common_options, *options], stderr=subprocess.DEVNULL)
    admin_store, database_numbers = MySQLStore(f"mysql://root@127.0.0.1:{port}"), itertools.count()

    def create_store():
        name = f"test_{next(database_numbers)}"
        admin_store.execute(f"CREATE DATABASE {name}")
        return MySQLStore(f"{admin_store.url}/{name}")

    try:
        wait_until(lambda: admin_store.execute("SELECT 1") is None)
        yield create_store
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(directory)
