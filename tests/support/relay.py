"""A TCP proxy on 127.0.0.1 that simulates a network hang between a client and a test server."""

import math
import socket
import threading
from contextlib import suppress


class Relay:
    """A connection that is used while `frozen` hangs permanently. Exceeding `max_request_count` sets `frozen`.

    While `blocks_statements`, it forwards only logins, like a PostgreSQL pooler with no free server connection.
    """

    def __init__(self, port, max_request_count=math.inf):
        self.frozen, self.request_count, self.max_request_count = False, 0, max_request_count
        self.blocks_statements, self.blocked_count = False, 0
        self.sockets, self.target = [], ("127.0.0.1", port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def convert_url(self, url):
        return url.replace(f":{self.target[1]}/", f":{self.port}/")

    def close(self):
        for connection in (self.listener, *self.sockets):
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(self.target)
                self.sockets += [client, server]
                for source, sink in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._forward_data, args=(source, sink, source is client), daemon=True
                    ).start()

    def _forward_data(self, source, sink, is_request):
        with suppress(OSError):
            while data := source.recv(65536):
                self.request_count += is_request
                if self.request_count > self.max_request_count:
                    self.frozen = True
                if self.frozen or (self.blocks_statements and is_request and data[:1] in b"QP"):
                    self.blocked_count += 1
                    return
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        source.close()
