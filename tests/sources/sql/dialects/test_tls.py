"""The TLS URLs of docs/databases.md, against real servers."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from ssl import PROTOCOL_TLS_SERVER, SSLContext
from urllib.parse import quote

import pytest

from monitor.config import Source
from monitor.errors import ConfigError, SourceError
from monitor.sources.sql.database import Database
from tests.sources.streams import (
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
)
from tests.support.certificates import create_certificate_chain
from tests.support.mysql import run_mysql_server
from tests.support.postgres import Postgres
from tests.support.servers import wait_until
from tests.support.stores import Store
from tests.support.trino import PASSWORD


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return create_certificate_chain(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def other_ca(tmp_path_factory):
    return create_certificate_chain(tmp_path_factory.mktemp("other")).ca


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.service) for name in ("mysql", "mariadb")])
def mysql_tls_store(request, certificates):
    options = [f"--ssl-ca={certificates.ca}", f"--ssl-cert={certificates.certificate}", f"--ssl-key={certificates.key}"]
    with run_mysql_server(request.param, *options) as create_store:
        yield create_store()


def fetch_row(url, sql, **settings):
    with Database(Source(url=url, **settings)) as database:
        return database.fetch_rows(sql)[0]


def get_mysql_tls_version(url):
    return fetch_row(url, "SHOW SESSION STATUS LIKE 'Ssl_version'")[1]


def test_mysql_modes_encrypt(mysql_tls_store, certificates, other_ca):
    for query in (
        "",
        "ssl-mode=PREFERRED",
        "ssl-mode=REQUIRED",
        "ssl_mode=required",
        "sslmode=require",
        "sslMode=REQUIRED",
        "ssl=true",
        f"ssl-mode=REQUIRED&ssl-ca={other_ca}",
        f"ssl-mode=VERIFY_CA&ssl-ca={certificates.ca}",
        f"ssl-mode=VERIFY_IDENTITY&ssl-ca={certificates.ca}",
        f"ssl_ca={certificates.ca}",
    ):
        assert get_mysql_tls_version(f"{mysql_tls_store.url}?{query}") == "TLSv1.3", query
    assert get_mysql_tls_version(f"{mysql_tls_store.url}?tls-version=TLSv1.2") == "TLSv1.2"
    for query in ("ssl-mode=DISABLED", "ssl_disabled=true"):
        assert get_mysql_tls_version(f"{mysql_tls_store.url}?{query}") == "", query


def test_mysql_verifies_the_authority(mysql_tls_store, other_ca):
    modes = ("", "ssl-mode=VERIFY_CA&", "ssl-mode=VERIFY_IDENTITY&")
    for query in (*(f"{mode}ssl-ca={other_ca}" for mode in modes), "ssl-mode=VERIFY_IDENTITY"):
        with pytest.raises(SourceError, match="certificate verify failed"):
            get_mysql_tls_version(f"{mysql_tls_store.url}?{query}")


def test_mysql_verifies_the_host_name(mysql_tls_store, certificates):
    url, ca = mysql_tls_store.url.replace("127.0.0.1", "localhost"), certificates.ca
    for query in (f"ssl-mode=VERIFY_CA&ssl-ca={ca}", f"ssl-ca={ca}", f"ssl_ca={ca}&ssl_check_hostname=false"):
        assert get_mysql_tls_version(f"{url}?{query}"), query
    for query in (f"ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}", f"ssl_ca={ca}"):
        with pytest.raises(SourceError, match="Hostname mismatch"):
            get_mysql_tls_version(f"{url}?{query}")


def test_mysql_client_certificate_counts_and_cancels(mysql_tls_store, certificates):
    mysql_tls_store.load_stream(generate_rows())
    mysql_tls_store.execute(
        "CREATE USER reader@'127.0.0.1' REQUIRE X509",
        "CREATE USER reader@localhost REQUIRE X509",
        "GRANT SELECT ON *.* TO reader@'127.0.0.1', reader@localhost",
    )
    url = mysql_tls_store.url.replace("root@", "reader@") + "?ssl-mode=REQUIRED"
    with pytest.raises(SourceError, match="Access denied"):
        get_mysql_tls_version(url)
    reader = Store(f"{url}&ssl-cert={certificates.certificate}&ssl-key={certificates.key}")
    assert_matches_oracle(reader, make_joined_model(), generate_rows())

    running = "SELECT COUNT(*) FROM information_schema.processlist WHERE state = 'User sleep'"
    with reader.open_database(timeout="20s") as database:

        def cancel_when_running():
            wait_until(lambda: fetch_row(mysql_tls_store.url, running)[0])
            database.cancel_statements()

        threading.Thread(target=cancel_when_running).start()
        with pytest.raises(SourceError, match="Query execution was interrupted'"):
            database.fetch_rows("SELECT id FROM predictions WHERE SLEEP(5 + id)")


@pytest.mark.service
def test_mysql_required_rejects_a_server_without_tls():
    with run_mysql_server("mariadb", "--skip-ssl") as create_store:
        url = create_store().url
        assert get_mysql_tls_version(f"{url}?ssl-mode=PREFERRED") == ""
        with pytest.raises(SourceError, match="SSL is required"):
            get_mysql_tls_version(f"{url}?ssl-mode=REQUIRED")


@pytest.mark.service
def test_mysql_select_limit_does_not_truncate_counts(mariadb):
    store = mariadb()
    store.load_stream(generate_rows())
    assert_matches_oracle(
        Store(f"{store.url}?init_command={quote('SET sql_select_limit = 3')}"), make_joined_model(), generate_rows()
    )


@pytest.mark.service
@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql://127.0.0.1/db?ssl-mod=REQUIRED", "`ssl-mod` is not a parameter.*Did you mean `ssl-mode`"),
        ("mariadb://127.0.0.1/db?serverTimezone=UTC", "`serverTimezone` is not a parameter"),
        ("mysql://127.0.0.1/db?ssl-mode=ALWAYS", "'ALWAYS'; expected one of DISABLED"),
        ("mysql://127.0.0.1/db?ssl-mode=VERIFY_CA", "needs `ssl-ca`"),
        ("mysql://127.0.0.1/db?ssl-ca=/missing.pem", "`ssl-ca` could not be loaded from /missing.pem"),
        ("mysql://127.0.0.1/db?connect_timeout=soon", "`connect_timeout` must be an integer"),
        ("trino://user:secret@127.0.0.1/db?http_scheme=http", "credentials over plain HTTP"),
        ("trino://user@127.0.0.1/db?SSL=false&access_token=secret", "credentials over plain HTTP"),
        ("trino://user@127.0.0.1/db?session_properties=a:1", "`session_properties` must be a JSON object"),
        ("clickhouse://user@127.0.0.1/db?secure=maybe", "`secure` must be true or false"),
    ],
)
def test_invalid_url_is_rejected_before_connecting(url, message):
    with pytest.raises(ConfigError, match=message):
        Database(Source(url=url))


@pytest.mark.service
def test_postgres_verifies_the_server(certificates, other_ca):
    server = Postgres("ssl=on")
    for name, path in (("ssl_cert_file", certificates.certificate), ("ssl_key_file", certificates.key)):
        copy = shutil.copy(path, server.directory)
        if server.user:
            shutil.chown(copy, server.user)
        server.settings.append(f"{name}={copy}")
    sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    with server:
        url = f"{server.get_url()}?sslmode=verify-full&sslrootcert="
        assert fetch_row(f"{url}{certificates.ca}", sql) == (True,)
        with pytest.raises(SourceError, match="certificate verify failed"):
            fetch_row(f"{url}{other_ca}", sql)


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_trino_authenticates_over_https_on_any_port(trino, other_ca, monkeypatch):
    store = trino()
    store.load_stream(generate_rows())
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(other_ca))
    url = f"{store.https_url}?verify={store.ca_path}"
    assert_matches_oracle(Store(url), make_joined_model(), generate_rows(), password=PASSWORD)
    assert list(fetch_row(f"{store.https_url}?verify=false", "SELECT current_user", password=PASSWORD)) == ["reader"]
    with pytest.raises(SourceError, match="401"):
        fetch_row(url, "SELECT 1", password="wrong")
    with pytest.raises(SourceError, match="certificate verify failed"):
        fetch_row(store.https_url, "SELECT 1", password=PASSWORD)


@pytest.mark.cluster
def test_trino_keeps_session_properties(trino):
    url = trino().url + '?session_properties={"join_distribution_type":"BROADCAST"}'
    with Database(Source(url=url, timeout="90s")) as database:
        session = {name: value for name, value, *_ in database.fetch_rows("SHOW SESSION")}
    assert (session["join_distribution_type"], session["query_max_run_time"]) == ("BROADCAST", "90.0s")


@pytest.mark.service
@pytest.mark.parametrize(
    ("address", "expected_scheme"),
    [
        ("user@127.0.0.1:8080/db", "http"),
        ("user@127.0.0.1:8443/db", "https"),
        ("user@127.0.0.1:8443/db?http_scheme=http", "http"),
        ("user@127.0.0.1:9000/db?SSL=true", "https"),
        ("user:secret@127.0.0.1:8080/db", "https"),
        ("user@127.0.0.1:8080/db?access_token=secret", "https"),
        ("user:secret@127.0.0.1:8080/db?allow_insecure_auth=true", "http"),
    ],
)
def test_trino_scheme(address, expected_scheme):
    assert Store(f"trino://{address}").dialect.get_connect_args()["http_scheme"] == expected_scheme


@pytest.fixture
def start_http_server():
    """Return a function that serves `body` to every request, and returns the port and the requests' headers."""
    servers = []

    def start(body, certificates=None):
        received_headers = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                received_headers.append(self.headers)
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body.encode())

            do_GET = do_DELETE = do_POST

        server = HTTPServer(("127.0.0.1", 0), Handler)
        if certificates:
            context = SSLContext(PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.certificate, certificates.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        servers.append(server)
        return server.server_port, received_headers

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.service
def test_trino_password_does_not_follow_a_plain_http_result_url(start_http_server, certificates):
    http_port, http_requests = start_http_server("{}")
    next_uri = f"http://127.0.0.1:{http_port}/v1/statement/1"
    body = json.dumps({"id": "1", "infoUri": next_uri, "nextUri": next_uri, "stats": {}})
    https_port, https_requests = start_http_server(body, certificates)
    with pytest.raises(SourceError, match="process-forwarded"):
        fetch_row(f"trino://user:secret@127.0.0.1:{https_port}/db?verify={certificates.ca}", "SELECT 1")
    assert "Authorization" in https_requests[0]
    assert not http_requests


@pytest.mark.service
@pytest.mark.parametrize("secure", ["true", "1"])
def test_clickhouse_verifies_the_server(start_http_server, certificates, other_ca, secure):
    """Only the handshake is covered: chdb has no HTTP interface."""
    port, requests = start_http_server("", certificates)
    url = f"clickhouse://user:secret@127.0.0.1:{port}/db?secure={secure}&ca_cert="
    with pytest.raises(SourceError, match="certificate verify failed"):
        fetch_row(f"{url}{other_ca}", "SELECT 1")
    assert not requests
    with pytest.raises(SourceError):
        fetch_row(f"{url}{certificates.ca}", "SELECT 1")
    assert "Authorization" in requests[0]
