from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from apprise import URLBase
from requests.adapters import HTTPAdapter

from monitor.notify import outbox
from tests.support.alerting import open_notifier
from tests.support.receivers import SmtpServer, Webhook


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(outbox, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(URLBase, "throttle", lambda *arguments, **options: None)


@pytest.fixture
def webhook():
    with Webhook() as server:
        yield server


@pytest.fixture
def api(webhook, monkeypatch):
    """The local server that receives every HTTP request of every Apprise plugin, with its path and query."""
    original_send = HTTPAdapter.send

    def send_to_loopback(adapter, request, **options):
        request.url = urlsplit(request.url)._replace(scheme="http", netloc=f"127.0.0.1:{webhook.port}").geturl()
        return original_send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(HTTPAdapter, "send", send_to_loopback)
    webhook.response_body = b'{"ok": true, "requestId": "request-1", "channel": "C1"}'
    return webhook


@pytest.fixture
def smtp():
    with SmtpServer() as server:
        yield server


class FakeMonotonicClock:
    seconds = 1000.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return FakeMonotonicClock()


@pytest.fixture
def start_notifier(tmp_path):
    """Return a function that stops the previous notifier and starts a new one on the same store."""
    with ExitStack() as running:

        def restart(**settings):
            running.close()
            return running.enter_context(open_notifier(tmp_path, **settings))

        yield restart
