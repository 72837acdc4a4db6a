"""A Trino coordinator and a separate worker, on loopback."""

import hashlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.certificates import create_certificate_chain
from tests.support.servers import TOOLS, find_free_port, find_program, wait_until
from tests.support.stores import Store

PASSWORD = "p@ss:w/rd"  # of the user `reader`, over HTTPS


class TrinoStore(Store):
    types = {"TIMESTAMP": "TIMESTAMP(6)", "TIMESTAMPTZ": "TIMESTAMP(6) WITH TIME ZONE"}
    has_indexes = False

    def execute(self, *statements):
        with self.open_cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
                cursor.fetchall()

    def insert_rows(self, name, rows):
        """Insert one string and cast its parts, because Trino takes seconds to plan thousands of typed literals."""
        columns = [
            f"CAST(NULLIF(r[{i + 1}], '~') AS {self.column_types[name][column]})" for i, column in enumerate(rows)
        ]
        text = "|".join("^".join(row) for row in rows.astype(object).where(rows.notna(), "~").map(str).to_numpy())
        lines = f"SELECT SPLIT(line, '^') AS r FROM UNNEST(SPLIT({self.dialect.build_literal(text)}, '|')) t (line)"
        if len(rows):
            self.execute(
                f"INSERT INTO {self.dialect.quote_identifier(name)} SELECT {', '.join(columns)} FROM ({lines})"
            )


@contextmanager
def run_trino_cluster():
    """Yield a function that creates a store in a new schema."""
    trino_home = Path(find_program(str(TOOLS / "trino/opt/trino-server/bin/launcher"))).parents[1]
    directory, port = Path(tempfile.mkdtemp(prefix="recall-monitor-trino-")), find_free_port()
    (directory / "plugin").mkdir()
    for plugin in ("memory", "password-authenticators"):
        (directory / "plugin" / plugin).symlink_to(trino_home / "plugin" / plugin)
    https_port, certificates = find_free_port(), create_certificate_chain(directory)
    https_properties = _configure_https(directory, https_port, certificates)
    nodes = [
        _start_node(trino_home, directory, "coordinator", port, port, https_properties),
        _start_node(trino_home, directory, "worker", find_free_port(), port),
    ]
    admin_store, schema_numbers = TrinoStore(f"trino://test@127.0.0.1:{port}/memory"), itertools.count()

    def create_store():
        name = f"test_{next(schema_numbers)}"
        admin_store.execute(f"CREATE SCHEMA {name}")
        store = TrinoStore(f"{admin_store.url}/{name}")
        store.https_url, store.ca_path = f"trino://reader@127.0.0.1:{https_port}/memory/{name}", certificates.ca
        return store

    try:
        active_nodes_query = "SELECT COUNT(*) FROM system.runtime.nodes WHERE state = 'active'"
        wait_until(lambda: admin_store.open_database().fetch_value(active_nodes_query) == 2, timeout_seconds=240)
        yield create_store
    finally:
        for node in nodes:
            node.kill()
            node.wait()
        shutil.rmtree(directory)


def _configure_https(directory, https_port, certificates):
    """Return the coordinator's properties for password authentication over HTTPS. HTTP needs no password."""
    salt, iteration_count = os.urandom(16), 1000
    digest = hashlib.pbkdf2_hmac("sha1", PASSWORD.encode(), salt, iteration_count, 64)
    (directory / "passwords").write_text(f"reader:{iteration_count}:{salt.hex()}:{digest.hex()}\n")
    (directory / "authenticator.properties").write_text(
        f"password-authenticator.name=file\nfile.password-file={directory}/passwords\n"
    )
    (directory / "keystore.pem").write_text(certificates.key.read_text() + certificates.certificate.read_text())
    return (
        f"http-server.https.enabled=true\nhttp-server.https.port={https_port}\n"
        f"http-server.https.keystore.path={directory}/keystore.pem\nhttp-server.authentication.type=PASSWORD\n"
        f"password-authenticator.config-files={directory}/authenticator.properties\n"
        "http-server.authentication.allow-insecure-over-http=true\n"
    )


def _start_node(trino_home, directory, name, port, coordinator_port, extra_properties=""):
    etc = directory / name / "etc"
    (etc / "catalog").mkdir(parents=True)
    (etc / "catalog/memory.properties").write_text("connector.name=memory\n")
    (etc / "jvm.config").write_text("-Xmx1G\n-XX:TieredStopAtLevel=1\n-Djdk.attach.allowAttachSelf=true\n")
    (etc / "node.properties").write_text(
        f"node.environment=test\nnode.id={name}\nnode.bind-ip=127.0.0.1\nnode.internal-address=127.0.0.1\n"
        f"plugin.dir={directory}/plugin\n"
    )
    role = (
        "coordinator=true\nnode-scheduler.include-coordinator=false" if name == "coordinator" else "coordinator=false"
    )
    (etc / "config.properties").write_text(
        f"{role}\nhttp-server.http.port={port}\ndiscovery.uri=http://127.0.0.1:{coordinator_port}\n"
        f"internal-communication.shared-secret=test-cluster\n{extra_properties}"
    )
    return subprocess.Popen(
        [sys.executable, trino_home / "bin/launcher.py", "run", "--etc-dir", etc, "--data-dir", directory / name],
        env=os.environ | {"PATH": f"{TOOLS / 'trino/bin'}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
