"""Notification receivers on 127.0.0.1: an HTTP webhook and an SMTP server, both with injectable failures."""

import email
import email.policy
import json
import re
import socketserver
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    body: object
    status: int


class Webhook:
    """`status` is an HTTP status, or a function from the body to one. While `hang` is true, nothing is sent."""

    def __init__(self, tls=None):
        self.status = 200
        self.hang = False
        self.response_body = b"ok"
        self.error_headers = {}  # of responses with a status of 400 or more
        self.requests = []  # every attempt
        self.closing = threading.Event()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _WebhookHandler)
        self.server.webhook = self
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.port = self.server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/hook"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()

    @property
    def bodies(self):
        """The bodies of the requests with a 2xx response, in order."""
        return [request.body for request in self.requests if 200 <= request.status < 300]

    def get_alerts(self, status=None, **labels):
        return [
            alert
            for body in self.bodies
            for alert in body["alerts"]
            if status in (None, alert["status"]) and labels.items() <= alert["labels"].items()
        ]


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        webhook = self.server.webhook
        length = int(self.headers["Content-Length"])
        content = self.rfile.read(length)
        if len(content) < length:  # the sender was killed
            return
        try:
            body = json.loads(content)
        except ValueError:
            body = content.decode()
        if webhook.hang:
            webhook.requests.append(Request(self.path, dict(self.headers), body, 0))
            while webhook.hang and not webhook.closing.wait(0.01):
                pass
            return
        status = webhook.status(body) if callable(webhook.status) else webhook.status
        webhook.requests.append(Request(self.path, dict(self.headers), body, status))
        self.send_response_only(status)
        headers = {"Date": self.date_time_string()} | (webhook.error_headers if status >= 400 else {})
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(webhook.response_body)))
        self.end_headers()
        self.wfile.write(webhook.response_body)

    def log_message(self, *_):
        pass


class SmtpServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _SmtpHandler)
        self.refused_addresses = set()
        self.disconnects_on_refusal = False
        self.mailboxes = defaultdict(list)  # messages by envelope recipient
        self.url = f"mailto://127.0.0.1:{self.server_address[1]}?smtp=127.0.0.1&from=monitor@example.com"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_subjects(self, address):
        return [message["Subject"] for message in self.mailboxes[address]]


class _SmtpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 test\r\n")
        recipients = []
        for line in self.rfile:
            command, reply = line[:4].upper(), b"250 ok\r\n"
            if command == b"MAIL":
                recipients = []
            elif command == b"RCPT":
                address = re.search("<(.*)>", line.decode())[1]
                if address in self.server.refused_addresses:
                    if self.server.disconnects_on_refusal:
                        return
                    reply = b"550 no such user\r\n"
                else:
                    recipients.append(address)
            elif command == b"DATA":
                self.wfile.write(b"354 continue\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                for address in recipients:
                    self.server.mailboxes[address].append(
                        email.message_from_bytes(content, policy=email.policy.default)
                    )
            self.wfile.write(reply)
