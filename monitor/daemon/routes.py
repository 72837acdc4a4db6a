"""The HTTP routes. They render published snapshots and never query a database."""

import asyncio
import gzip
import hmac
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, Protocol

from aiohttp import encode_basic_auth, web
from aiohttp.typedefs import Handler

from monitor.config import Config
from monitor.results import Snapshot
from monitor.time_utils import Clock
from monitor.views.html import CONTENT_SECURITY_POLICY, render_runbook_page, render_status_page
from monitor.views.json import render_report_json
from monitor.views.prometheus import METRICS_CONTENT_TYPE, RenderedSeries, render_exposition
from monitor.views.prometheus.daemon_metrics import DaemonHealth, is_snapshot_fresh

log = logging.getLogger(__name__)

_HTML_CONTENT_TYPE = "text/html; charset=utf-8"
_READY_TIMEOUT_SECONDS = 3  # Policy: how long a request waits for startup before it gets a 503
_MIN_GZIP_BYTES = 1000  # Policy: a smaller body fits in one packet
_STALE_EVALUATION_ERROR = (
    "An evaluation is overdue, so these figures are old. A query to the source may be slow or hung."
)
_COMMON_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
}


class DaemonView(Protocol):
    config: Config
    clock: Clock
    ready: threading.Event

    def get_snapshots(self) -> list[Snapshot]: ...

    def get_rendered_series(self) -> list[RenderedSeries]: ...

    def get_health(self) -> DaemonHealth: ...


class _Document(NamedTuple):
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    is_gzip: bool = False


def create_application(daemon: DaemonView) -> web.Application:
    async def get_liveness(_: web.Request) -> web.Response:
        return web.Response(text="Healthy.\n")

    async def get_readiness(_: web.Request) -> web.Response:
        if not daemon.ready.is_set():
            raise web.HTTPServiceUnavailable(text="Starting.\n")
        return web.Response(text="Ready.\n")

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"], text="This server is read-only.\n")
        is_probe = request.match_info.handler in (get_liveness, get_readiness)
        if not is_probe and not _is_authorized(request, daemon.config):
            challenge = {"WWW-Authenticate": 'Basic realm="recall-monitor", charset="UTF-8"'}
            raise web.HTTPUnauthorized(text="Give the user name and password.\n", headers=challenge)
        return await handler(request)

    handlers: dict[str, Handler] = {
        "/-/healthy": get_liveness,
        "/-/ready": get_readiness,
        "/metrics": _ThreadedView(partial(_render_when_ready, _render_metrics, daemon)).handle_request,
        "/api/report": _ThreadedView(partial(_render_when_ready, _render_report, daemon)).handle_request,
        "/runbook": _ThreadedView(
            lambda _: _Document(render_runbook_page().encode(), _HTML_CONTENT_TYPE)
        ).handle_request,
        "/": _ThreadedView(partial(_render_when_ready, _render_status_page, daemon)).handle_request,
    }
    application = web.Application(middlewares=[_handle_errors, check_access])
    application.add_routes(web.get(path + "{trailing_slashes:/*}", handler) for path, handler in handlers.items())
    application.on_response_prepare.append(_add_common_headers)
    return application


class _ThreadedView:
    """Renders and compresses in its own thread, so a slow view delays neither the event loop nor another view."""

    def __init__(self, render: Callable[[str | None], _Document]) -> None:
        self._render = render
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="http-view")
        self._pending_renders: dict[tuple[str | None, bool], asyncio.Future[_Document]] = {}

    async def handle_request(self, request: web.Request) -> web.Response:
        accepts_gzip = "gzip" in request.headers.get("Accept-Encoding", "").replace(",", " ").split()
        key = (request.query.get("model") or None, accepts_gzip)
        # Concurrent requests share one render, so that a burst of them builds no queue.
        if key not in self._pending_renders:
            future = asyncio.get_running_loop().run_in_executor(self._executor, self._render_and_compress, *key)
            future.add_done_callback(lambda _: self._pending_renders.pop(key))
            self._pending_renders[key] = future
        document = await self._pending_renders[key]
        headers = {"Content-Type": document.content_type} | ({"Content-Encoding": "gzip"} if document.is_gzip else {})
        return web.Response(body=document.body, status=document.status, headers=headers)

    def _render_and_compress(self, model_name: str | None, accepts_gzip: bool) -> _Document:
        """`Response.enable_compression` would compress the shared body again for each request."""
        document = self._render(model_name)
        if accepts_gzip and len(document.body) > _MIN_GZIP_BYTES:
            return document._replace(body=gzip.compress(document.body, compresslevel=1), is_gzip=True)
        return document


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        raise web.HTTPNotFound(text="Try /, /metrics, /api/report or /runbook.\n") from None
    except web.HTTPException:
        raise
    except Exception:
        log.exception("request failed", extra={"path": request.path})
        raise web.HTTPInternalServerError(text="Failed; see the daemon's log.\n") from None


async def _add_common_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_COMMON_HEADERS)


def _is_authorized(request: web.Request, config: Config) -> bool:
    auth = config.server.basic_auth
    if auth is None:
        return True
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    received = f"{scheme.capitalize()} {token.strip()}"
    return received.isascii() and hmac.compare_digest(
        received, encode_basic_auth(auth.username, auth.resolved_password or "")
    )


def _render_when_ready(
    render: Callable[[DaemonView, str | None], _Document], daemon: DaemonView, model_name: str | None
) -> _Document:
    """Wait for startup: a response without the stored alerts would resolve them in Prometheus."""
    if not daemon.ready.wait(_READY_TIMEOUT_SECONDS):
        return _Document(b"Starting.\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
    return render(daemon, model_name)


def _render_metrics(daemon: DaemonView, _: str | None) -> _Document:
    return _Document(
        render_exposition(daemon.get_rendered_series(), daemon.get_health(), daemon.clock()), METRICS_CONTENT_TYPE
    )


def _render_report(daemon: DaemonView, model_name: str | None) -> _Document:
    now = daemon.clock()
    selected = [snapshot for snapshot in _get_snapshots(daemon, now) if model_name in (None, snapshot.name)]
    status = HTTPStatus.OK if selected else HTTPStatus.NOT_FOUND
    return _Document(render_report_json(now, selected).encode(), "application/json", status)


def _render_status_page(daemon: DaemonView, model_name: str | None) -> _Document:
    now = daemon.clock()
    snapshots = _get_snapshots(daemon, now)
    is_found = any(model_name in (None, snapshot.name) for snapshot in snapshots)
    page = render_status_page(snapshots, now, live=True, only=model_name)
    return _Document(page.encode(), _HTML_CONTENT_TYPE, HTTPStatus.OK if is_found else HTTPStatus.NOT_FOUND)


def _get_snapshots(daemon: DaemonView, now: datetime) -> list[Snapshot]:
    snapshots, health = daemon.get_snapshots(), daemon.get_health()
    return [_mark_if_stale(snapshot, health, now) for snapshot in snapshots]


def _mark_if_stale(snapshot: Snapshot, health: DaemonHealth, now: datetime) -> Snapshot:
    """A hung query reports no error until its timeout, and meanwhile the model must not be reported as healthy."""
    is_stale = snapshot.evaluation and not snapshot.error and not is_snapshot_fresh(snapshot, health, now)
    return replace(snapshot, error=_STALE_EVALUATION_ERROR) if is_stale else snapshot
