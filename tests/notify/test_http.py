import base64
import logging
import ssl
import subprocess

import pytest
from click.testing import CliRunner

from monitor.cli import main
from monitor.errors import ConfigError
from monitor.pipeline import commit_model
from tests.support.alerting import drain_outboxes, make_alert_state, make_episode, write_and_load_config, write_config
from tests.support.receivers import Webhook
from tests.support.servers import find_free_port, find_program, wait_until


def invoke_test_alert(directory, *arguments, **settings):
    return CliRunner().invoke(main, ["test-alert", "-c", str(write_config(directory, **settings)), *arguments])


def test_test_alert_reports_each_receiver_and_creates_no_store(tmp_path, webhook):
    receivers = [webhook.url, {"url": f"http://127.0.0.1:{find_free_port()}/s3cr3t", "name": "dead"}]
    receivers.append({"url": webhook.url, "match": {"team": "other"}})
    result = invoke_test_alert(tmp_path, webhook=receivers, labels={"team": "risk"})
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "webhook-1: sent",
        "dead: failed: connection refused",
        "webhook-3: skipped, as its `match` does not take this alert",
    ]
    assert (
        invoke_test_alert(tmp_path, "--receiver", "webhook-1", "--severity", "warning", webhook=receivers).exit_code
        == 0
    )
    assert [alert["labels"] for alert in webhook.get_alerts()] == [
        {"alertname": "TestAlert", "severity": "critical", "model": "fraud", "team": "risk"},
        {"alertname": "TestAlert", "severity": "warning", "model": "fraud"},
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]
    assert (
        invoke_test_alert(tmp_path).exit_code
        == invoke_test_alert(tmp_path, "--receiver", "nobody", webhook=receivers).exit_code
        == 2
    )


def test_a_receiver_that_hangs_times_out(tmp_path, webhook):
    webhook.hang = True
    assert (
        "no response within 0.1 s"
        in invoke_test_alert(tmp_path, webhook={"url": webhook.url, "timeout": "100ms"}).stdout
    )


def test_each_authentication_method_sets_the_header(tmp_path, webhook):
    (tmp_path / "token").write_text("from-file\n")
    settings_by_header = {
        "Basic " + base64.b64encode(b"me:p@ss:/").decode(): {"basic_auth": {"username": "me", "password": "p@ss:/"}},
        "Basic " + base64.b64encode(b"me:a@b").decode(): {"url": webhook.url.replace("//", "//me:a%40b@")},
        "Bearer token": {"bearer_token": "token"},
        "Bearer from-file": {"bearer_token_file": "token"},
        "GenieKey key": {"headers": {"Authorization": "GenieKey key"}},
    }
    for expected, settings in settings_by_header.items():
        assert invoke_test_alert(tmp_path, webhook={"url": webhook.url} | settings).exit_code == 0
        assert webhook.requests[-1].headers["Authorization"] == expected


def test_a_private_ca_and_a_client_certificate(tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    command = [find_program("openssl"), *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "cert.pem")
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    with Webhook(context) as webhook:
        assert "certificate is not trusted" in invoke_test_alert(tmp_path, webhook=webhook.url).stdout
        tls = {"ca_file": "cert.pem", "cert_file": "cert.pem", "key_file": "key.pem"}
        assert invoke_test_alert(tmp_path, webhook={"url": webhook.url, "tls": tls}).exit_code == 0
        assert invoke_test_alert(tmp_path, webhook={"url": webhook.url, "tls": {"ca_file": "key.pem"}}).exit_code == 2
        assert len(webhook.bodies) == 1


@pytest.mark.parametrize(
    ("settings", "expected_hint"),
    [
        ({"url": "localhost:9093/s3cr3t"}, "write a URL"),
        ({"url": "slack://s3cr3t"}, "apprise"),
        ({"url": "http://me:s3cr3t/x@127.0.0.1"}, "basic_auth"),
        ({"url": "http://[s3cr3t"}, "write a URL"),
        ({"url": "http://me:s3cr3t@127.0.0.1", "bearer_token": "s3cr3t"}, "only one"),
        ({"url": "http://127.0.0.1", "headers": {"X-Key": "s3cr3t\nHost: x"}}, "one line"),
        ({"url": "http://127.0.0.1", "bearer_token": ""}, "empty"),
        ({"url": "http://127.0.0.1", "match": {"severity": "page"}}, "critical"),
    ],
)
def test_an_invalid_receiver_is_rejected_without_its_secret(tmp_path, settings, expected_hint):
    with pytest.raises(ConfigError, match=rf"notify\.webhook\[0\].*{expected_hint}") as error:
        write_and_load_config(tmp_path, webhook=[settings])
    assert "s3cr3t" not in str(error.value).replace(str(tmp_path), "")


def test_no_secret_reaches_a_log_a_status_or_the_store(start_notifier, webhook, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    webhook.status = 500
    url = f"://me:s3cr3t@127.0.0.1:{webhook.port}/s3cr3t?key=s3cr3t"
    notifier = start_notifier(webhook="http" + url, alertmanager="http" + url, apprise="json" + url)
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    wait_until(lambda: all(status.failure_count for status in notifier.get_receiver_statuses()))
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))
    webhook.status = 200
    drain_outboxes(notifier)
    logged = repr([(record.getMessage(), vars(record)) for record in caplog.records])
    assert "HTTP 500" in logged
    assert "s3cr3t" not in logged + repr(notifier.get_receiver_statuses()) + stored.decode("latin-1")
