"""Runs aiohttp on an event loop in its own thread, with or without TLS. An open connection holds no thread."""

import asyncio
import logging
import os
import socket
import ssl
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from aiohttp import web

from monitor.config.daemon import Server, parse_listen_address
from monitor.errors import ConfigError

log = logging.getLogger(__name__)

# aiohttp logs each malformed request as an error and quotes its headers. The application logs its own exceptions.
_PROTOCOL_LOG = logging.getLogger("aiohttp.server")
_PROTOCOL_LOG.setLevel(logging.CRITICAL)

# Policy: limits that keep slow or numerous clients from exhausting the process or delaying its shutdown.
_IDLE_TIMEOUT_SECONDS = 10.0
_SHUTDOWN_TIMEOUT_SECONDS = 0.1
_ACCEPT_RETRY_SECONDS = 0.1
_MAX_CONNECTION_COUNT = 256
_MAX_HEADER_BYTES = 32768


class HttpServer:
    """Accepts the connections itself, because aiohttp's sites can neither limit their count nor switch TLS."""

    def __init__(self, settings: Server, application: web.Application) -> None:
        self._tls_context = load_tls_context(settings)
        self._listener = _open_listener(settings.listen)
        self._connections: deque[socket.socket] = deque()  # oldest first
        self._stop_requested: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve_requests(application)], name="http", daemon=True
        )
        self._thread.start()

    def set_tls_context(self, tls_context: ssl.SSLContext | None) -> None:
        """Applies to new connections. `None` selects plain HTTP."""
        self._tls_context = tls_context

    def stop(self) -> None:
        self._stop_requested.set_result(None)
        self._thread.join()

    async def _serve_requests(self, application: web.Application) -> None:
        runner = web.AppRunner(
            application,
            access_log=None,
            logger=_PROTOCOL_LOG,
            auto_decompress=False,
            max_field_size=_MAX_HEADER_BYTES,
            keepalive_timeout=_IDLE_TIMEOUT_SECONDS,  # also limits the wait for the first request's headers
            lingering_time=_IDLE_TIMEOUT_SECONDS,  # limits the wait for a request body
            shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        await runner.setup()
        assert runner.server is not None
        with self._listener:
            accept_task = asyncio.create_task(self._accept_connections(runner.server))
            await asyncio.wrap_future(self._stop_requested)
            accept_task.cancel()
            await asyncio.wait([accept_task])
        self._evict_connections(max_count=0)
        await runner.cleanup()

    async def _accept_connections(self, protocol_factory: web.Server) -> None:
        max_count = _get_max_connection_count()
        async with asyncio.TaskGroup() as handshakes:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError as error:  # such as EMFILE or ECONNABORTED
                    log.debug("cannot accept a connection", extra={"error": str(error)})
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                    continue
                self._connections.append(connection)
                self._evict_connections(max_count)
                handshakes.create_task(self._start_protocol(connection, protocol_factory))
                await asyncio.sleep(0)  # `sock_accept` does not yield while the backlog is non-empty

    async def _start_protocol(self, connection: socket.socket, protocol_factory: web.Server) -> None:
        tls_context = self._tls_context
        tls_timeout = _IDLE_TIMEOUT_SECONDS if tls_context else None
        try:
            # aiohttp has no write timeout. With this option, Linux drops a client that stops reading a response.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_IDLE_TIMEOUT_SECONDS * 1000))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await asyncio.get_running_loop().connect_accepted_socket(
                protocol_factory,
                connection,
                ssl=tls_context,
                ssl_handshake_timeout=tls_timeout,
                ssl_shutdown_timeout=tls_timeout,
            )
        except OSError as error:
            log.debug("connection failed before its first request", extra={"error": str(error)})

    def _evict_connections(self, max_count: int) -> None:
        """Disconnect the oldest clients until `max_count` remain. Refusing new ones would fail the probes."""
        self._connections = deque(connection for connection in self._connections if connection.fileno() != -1)
        while len(self._connections) > max_count:
            with suppress(OSError):
                self._connections.popleft().shutdown(socket.SHUT_RDWR)  # its transport then closes the descriptor


def _get_max_connection_count() -> int:
    """At most a quarter of the file descriptor limit, so that the databases and receivers have the rest."""
    descriptor_limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(_MAX_CONNECTION_COUNT, descriptor_limit // 4) if descriptor_limit > 0 else _MAX_CONNECTION_COUNT


def _open_listener(listen: str) -> socket.socket:
    """Bind the first usable address of the host in `listen`. `[::]` also accepts IPv4."""
    host, port = parse_listen_address(listen)
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        addresses, reason = [], getattr(error, "strerror", "Invalid host name")
    for family, _, _, _, address in addresses:
        is_dual_stack = address[0] == "::" and socket.has_dualstack_ipv6()
        try:
            listener = socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual_stack
            )
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
        else:
            listener.setblocking(False)
            return listener
    raise ConfigError(
        f"Cannot listen on {listen}: {reason}. "
        "Stop the process that uses the port, or choose another address with `server.listen` or --listen."
    )


def load_tls_context(settings: Server) -> ssl.SSLContext | None:
    if settings.tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without `password`, OpenSSL prompts on the terminal for an encrypted key.
        context.load_cert_chain(settings.tls.cert_file, settings.tls.key_file, password="")
    except OSError as error:
        reason = "they do not match or are not PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(
            f"server.tls: cannot use `cert_file` and `key_file` ({reason}); "
            "give a certificate and its key, with no passphrase"
        ) from None
    return context
