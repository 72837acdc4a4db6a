"""The HTTP server of a real daemon process."""

import httpx
import pytest

from tests.support.certificates import TLS_SETTINGS, create_certificate
from tests.support.daemon import DaemonProcess, write_config
from tests.support.servers import wait_until


def test_sighup_enables_replaces_and_disables_the_certificate(tmp_path, sqlite):
    def is_ready(tls_context):
        return httpx.get(f"https://{daemon.address}/-/ready", verify=tls_context, trust_env=False).is_success

    with DaemonProcess(tmp_path, "run", "-c", write_config(tmp_path, sqlite.url)) as daemon:
        wait_until(lambda: daemon.client.get("/-/ready").is_success)
        first_context = create_certificate(tmp_path)
        write_config(tmp_path, sqlite.url, server={"tls": TLS_SETTINGS})
        daemon.reload()
        wait_until(lambda: is_ready(first_context))

        second_context = create_certificate(tmp_path)
        daemon.reload()
        wait_until(lambda: is_ready(second_context))
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            is_ready(first_context)

        (tmp_path / "key.pem").write_text("truncated")
        daemon.reload()
        wait_until(lambda: any("server.tls" in line.get("error", "") for line in daemon.read_logs()))
        assert is_ready(second_context)

        write_config(tmp_path, sqlite.url)
        daemon.reload()
        wait_until(lambda: daemon.client.get("/-/ready").is_success)
