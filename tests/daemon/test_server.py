import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import psutil
import pytest

from monitor.config import load_config
from monitor.config.daemon import parse_listen_address
from monitor.daemon import routes
from monitor.daemon import server as http_server
from monitor.errors import ConfigError
from monitor.results import Evaluation, ReferenceMetrics, Snapshot, WindowMetrics
from monitor.views.prometheus import METRICS_CONTENT_TYPE, render_model_series
from monitor.views.prometheus.daemon_metrics import DaemonHealth
from tests.support.certificates import TLS_SETTINGS, create_certificate
from tests.support.daemon import get_day_time, write_config
from tests.support.servers import find_free_port, wait_until

VIEWS = ["/", "/?model=fraud", "/metrics", "/api/report", "/runbook"]
PROBES = ["/-/healthy", "/-/ready"]


@pytest.fixture
def start_server(tmp_path):
    def start(verify=False, **server):
        server = {"listen": find_free_port(), **server}
        config = load_config(write_config(tmp_path, "sqlite:///absent.db", server=server))
        daemon = SimpleNamespace(
            config=config, clock=lambda: get_day_time(1), ready=threading.Event(), get_health=DaemonHealth
        )
        daemon.get_snapshots = lambda: [Snapshot("fraud", None), Snapshot("spam", None)]
        daemon.get_rendered_series = lambda: [*map(render_model_series, daemon.get_snapshots())]
        daemon.ready.set()
        daemon.stack = stack.enter_context(ExitStack())
        daemon.stack.callback(http_server.HttpServer(config.server, routes.create_application(daemon)).stop)
        client = httpx.Client(base_url=config.server.base_url, verify=verify, trust_env=False)
        return daemon, stack.enter_context(client)

    with ExitStack() as stack:
        yield start


def test_routes_are_read_only(start_server):
    _, client = start_server()
    for path in VIEWS + PROBES:
        assert client.get(path).status_code == 200
        assert (client.head(path).status_code, client.head(path).content) == (200, b"")
        assert client.post(path).status_code == 405
    assert list(client.get("/api/report?model=spam").json()["models"]) == ["spam"]
    assert client.get("/?model=other").status_code == client.get("/config.yaml").status_code == 404
    plain = client.get("/", headers={"Accept-Encoding": "identity"})
    assert "content-encoding" not in plain.headers and plain.text == client.get("/").text


def test_no_gauges_are_served_until_the_stored_alerts_are_loaded(start_server, monkeypatch):
    monkeypatch.setattr(routes, "_READY_TIMEOUT_SECONDS", 0)
    daemon, client = start_server()
    daemon.ready.clear()
    assert [client.get(path).status_code for path in [*PROBES, "/metrics"]] == [200, 503, 503]


@pytest.mark.parametrize(("age_in_days", "is_stale"), [(0, False), (0.01, True)])
def test_stale_metrics_are_marked_in_the_gauges_the_status_page_and_the_report(start_server, age_in_days, is_stale):
    daemon, client = start_server()
    at = get_day_time(1 - age_in_days)
    evaluation = Evaluation(
        at=at,
        minority_classes=("positive",),
        reference=ReferenceMetrics(start=get_day_time(-28), end=get_day_time(0)),
        windows={"1d": WindowMetrics(start=get_day_time(0), end=at)},
    )
    daemon.get_snapshots = lambda: [Snapshot("fraud", evaluation, last_success_time=at)]
    assert ('figures_fresh{model="fraud"} 0' in client.get("/metrics").text) == is_stale
    assert (client.get("/api/report").json()["models"]["fraud"]["status"] == "failing") == is_stale
    assert ("overdue" in client.get("/").raise_for_status().text) == is_stale


def test_basic_auth_protects_every_route_except_the_probes(start_server):
    _, client = start_server(basic_auth={"username": "ops", "password": "pä:ss"})
    assert all(client.get(path).status_code == 200 for path in PROBES)
    for path in VIEWS:
        assert client.get(path).status_code == client.get(path, auth=("ops", "pa:ss")).status_code == 401
        assert client.get(path, auth=("ops", "pä:ss")).status_code == 200


def test_an_exception_in_a_view_returns_500_without_details(start_server, monkeypatch):
    _, client = start_server()
    monkeypatch.setattr(routes, "render_exposition", lambda *_: int("private"))
    response = client.get("/metrics")
    assert response.status_code == 500 and "private" not in response.text
    assert client.get("/api/report").status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "/-/ready/", 200), ("GET", "/absent", 401), ("POST", "/absent", 405)]
)
def test_every_response_has_the_security_headers(start_server, method, path, status):
    _, client = start_server(basic_auth={"username": "ops", "password": "secret"})
    response = client.request(method, path)
    assert response.status_code == status
    assert response.headers["cache-control"] == "no-store"
    assert response.headers["x-content-type-options"] == "nosniff"
    assert response.headers["content-security-policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("path", "content_type"),
    [
        ("/metrics/", METRICS_CONTENT_TYPE),
        ("/?model=", "text/html; charset=utf-8"),
        ("/runbook/", "text/html; charset=utf-8"),
    ],
)
def test_views_are_compressed_and_accept_a_trailing_slash(start_server, path, content_type):
    _, client = start_server()
    headers = client.get(path, headers={"Accept-Encoding": "deflate, gzip"}).raise_for_status().headers
    assert (headers["content-type"], headers["content-encoding"]) == (content_type, "gzip")


def test_authorization_scheme_is_case_insensitive_and_malformed_credentials_are_refused(start_server):
    _, client = start_server(basic_auth={"username": "Aladdin", "password": "open sesame"})
    token = b"QWxhZGRpbjpvcGVuIHNlc2FtZQ=="  # the example of RFC 7617
    assert client.get("/metrics", headers={"Authorization": b"bASIC  " + token}).status_code == 200
    for authorization in (b"Bearer " + token, b"Basic", b"Basic \xff\xfe", b"Basic " + token.lower()):
        response = client.get("/metrics", headers={"Authorization": authorization})
        assert response.status_code == 401
        assert response.headers["www-authenticate"] == 'Basic realm="recall-monitor", charset="UTF-8"'


def test_a_malformed_request_is_refused_and_not_logged(start_server, caplog):
    daemon, _ = start_server()
    with open_connection(daemon, b"GET / HTTP/1.1\r\nAuthorization : Basic secret\r\n\r\n") as connection:
        assert b" 400 " in connection.recv(100)
    assert not caplog.records


def test_a_tls_port_refuses_plain_http(start_server, tmp_path):
    daemon, client = start_server(create_certificate(tmp_path), tls=TLS_SETTINGS)
    with pytest.raises(httpx.TransportError):
        client.get(f"http://{daemon.config.server.listen}/metrics")
    assert client.get("/metrics").status_code == 200


def test_ipv6_is_served(start_server):
    if not socket.has_dualstack_ipv6():
        pytest.skip("the host has no IPv6")
    _, client = start_server(listen=f"[::1]:{find_free_port()}")
    assert client.get("/metrics").status_code == 200


def test_a_port_in_use_and_an_unusable_certificate_are_clear_errors(start_server, tmp_path):
    daemon, _ = start_server()
    with pytest.raises(ConfigError, match=r"Cannot listen on 127.0.0.1:\d+: Address already in use\. Stop"):
        start_server(listen=daemon.config.server.listen)
    with pytest.raises(ConfigError, match=r"server\.tls.*No such file"):
        start_server(tls=TLS_SETTINGS)
    create_certificate(tmp_path, passphrase="secret")
    with pytest.raises(ConfigError, match=r"server\.tls.*with no passphrase"):
        start_server(tls=TLS_SETTINGS)


def open_connection(daemon, payload=b""):
    connection = socket.create_connection(parse_listen_address(daemon.config.server.listen), timeout=20)
    connection.sendall(payload)
    return connection


def format_request(path):
    return f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode()


def count_server_connections(daemon):
    """The accepted sockets whose file descriptor is still open."""
    port = parse_listen_address(daemon.config.server.listen).port
    connections = psutil.Process().net_connections()
    return sum(entry.laddr.port == port and entry.status != psutil.CONN_LISTEN for entry in connections if entry.laddr)


@pytest.fixture(
    params=[
        pytest.param((False, b""), id="no bytes"),
        pytest.param((False, format_request("/")[:-5]), id="partial headers"),
        pytest.param((False, b"GET /-/ready HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n"), id="missing body"),
        pytest.param((False, format_request("/-/ready")), id="idle after a request"),
        pytest.param((False, format_request("/runbook")), id="unread response"),
        pytest.param((True, b""), id="no TLS handshake"),
        pytest.param((True, b"\x16\x03\x01\x02\x00\x01"), id="partial TLS handshake"),
    ]
)
def start_with_stalled_clients(request, start_server, tmp_path, monkeypatch):
    is_tls, payload = request.param
    monkeypatch.setattr(routes, "render_runbook_page", lambda: "x" * 1_000_000)

    def start(connection_count):
        daemon, client = start_server(create_certificate(tmp_path), tls=TLS_SETTINGS) if is_tls else start_server()
        for _ in range(connection_count):
            stack.enter_context(open_connection(daemon, payload))
        return daemon, client

    # Accepted sockets inherit this buffer size, so that the kernel cannot absorb the unread response.
    def open_listener(listen, open_original=http_server._open_listener):
        listener = open_original(listen)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        return listener

    monkeypatch.setattr(http_server, "_open_listener", open_listener)
    with ExitStack() as stack:
        yield start


def test_requests_complete_while_stalled_connections_are_open(start_with_stalled_clients, monkeypatch):
    monkeypatch.setattr(http_server, "_IDLE_TIMEOUT_SECONDS", 600)
    daemon, client = start_with_stalled_clients(200)
    for path in [*PROBES, "/metrics"]:
        assert client.get(path).status_code == 200
    assert count_server_connections(daemon) == 201


def test_stalled_connections_are_closed_after_the_idle_timeout(start_with_stalled_clients, monkeypatch):
    monkeypatch.setattr(http_server, "_IDLE_TIMEOUT_SECONDS", 0.3)
    daemon, client = start_with_stalled_clients(3)
    wait_until(lambda: client.get("/-/healthy").is_success)  # accepted after the stalled connections
    wait_until(lambda: count_server_connections(daemon) == 0)


def test_the_oldest_connections_are_closed_at_the_connection_limit(start_with_stalled_clients, monkeypatch):
    monkeypatch.setattr(http_server, "_IDLE_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(http_server, "_MAX_CONNECTION_COUNT", 10)
    daemon, client = start_with_stalled_clients(30)
    assert client.get("/metrics").status_code == 200
    wait_until(lambda: count_server_connections(daemon) == 10)


def test_stop_closes_stalled_connections_and_frees_the_port(start_with_stalled_clients, monkeypatch, caplog):
    monkeypatch.setattr(http_server, "_IDLE_TIMEOUT_SECONDS", 600)
    daemon, client = start_with_stalled_clients(3)
    assert client.get("/-/healthy").status_code == 200
    daemon.stack.close()
    assert count_server_connections(daemon) == 0
    socket.create_server(parse_listen_address(daemon.config.server.listen)).close()
    assert not caplog.records


def test_a_blocked_page_render_delays_no_other_route_and_serves_all_its_requests(start_server, monkeypatch):
    unblocked, render_calls = threading.Event(), []

    def render_page(*arguments, **_):
        render_calls.append(arguments)
        unblocked.wait()
        return "page"

    monkeypatch.setattr(routes, "render_status_page", render_page)
    daemon, client = start_server()
    with ExitStack() as stack:
        stack.callback(unblocked.set)
        connections = [stack.enter_context(open_connection(daemon, format_request("/"))) for _ in range(50)]
        wait_until(lambda: render_calls)
        for path in [*PROBES, "/metrics", "/api/report"]:
            assert client.get(path).status_code == 200
        unblocked.set()
        assert all(connection.recv(100).startswith(b"HTTP/1.1 200") for connection in connections)
    assert len(render_calls) == 1


@pytest.mark.parametrize(
    ("server", "url"),
    [
        ({}, "http://127.0.0.1:9788"),
        ({"listen": 80}, "http://127.0.0.1:80"),
        ({"listen": "[::1]:80"}, "http://[::1]:80"),
        ({"listen": "0.0.0.0:80"}, "http://localhost:80"),
        ({"external_url": "https://example.com/monitor/"}, "https://example.com/monitor"),
    ],
)
def test_base_url_is_derived_from_listen_or_external_url(tmp_path, server, url):
    assert load_config(write_config(tmp_path, "sqlite:///a.db", server=server)).server.base_url == url


@pytest.mark.parametrize(
    "server",
    [
        {"listen": "localhost"},
        {"listen": "localhost:70000"},
        {"external_url": "example.com"},
        {"external_url": "https://user:hunter2@example.com"},
        {"basic_auth": {"username": "ops"}},
        {"basic_auth": {"username": "ops", "password": ""}},
        {"tls": {"cert_file": "cert.pem"}},
    ],
)
def test_invalid_settings_name_their_key(tmp_path, server):
    with pytest.raises(ConfigError, match=rf"server\.{next(iter(server))}") as error:
        load_config(write_config(tmp_path, "sqlite:///a.db", server=server))
    assert "hunter2" not in str(error.value)
