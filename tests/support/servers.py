"""Real servers on loopback, and a proxy that makes S3 misbehave."""

import http.client
import os
import select
import socket
import socketserver
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from warmbatch.local.servers import find_program, free_port, start_minio, start_redis
from warmbatch_worker.errors import Refused

ACCESS_KEY, SECRET_KEY = "test-access", "test-secret"


def require(*names):
    """A missing server skips its tests on a developer's machine, and fails them in CI."""
    try:
        find_program(*names)
    except Refused as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing} See setup.sh.")


@contextmanager
def minio(folder):
    """Run MinIO, and yield its port."""
    require("minio")
    with start_minio(folder, port := free_port(), ACCESS_KEY, SECRET_KEY) as process:
        try:
            yield port
        finally:
            process.kill()


class Redis:
    """A Redis that a test may kill and start again. In its settings, `{port}` stands for its port."""

    def __init__(self, folder, *settings):
        require("valkey-server", "redis-server")
        folder.mkdir()
        self.folder = folder
        self.port = free_port()
        self._reservation = _reserve(self.port)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._settings = [setting.format(port=self.port) for setting in settings]
        self.start()

    def start(self):
        self.process = start_redis(self.folder, self.port, *self._settings)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._reservation.close()


def _reserve(port):
    """Keep other programs from being given the port while its server is down. Connections are still refused."""
    reservation = socket.socket()
    if sys.platform == "linux":  # Elsewhere it would keep the server out too.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", port))
    return reservation


class Exchange(BaseHTTPRequestHandler):
    """One request to the proxy. The server's `fault` may deal with it, and says so by returning True."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.server.fault(self):
            self.reply(*self.forward())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def forward(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, self.body, {k: v for k, v in self.headers.items() if k != "Expect"})
        with upstream.getresponse() as response:
            headers, content = dict(response.headers), response.read()
        upstream.close()
        headers.pop("Transfer-Encoding", None)
        return response.status, {"Content-Length": len(content)} | headers, content

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
        return True

    def refuse(self, status, code):
        content = f"<Error><Code>{code}</Code><Message>The proxy says no</Message></Error>".encode()
        return self.reply(status, {"Content-Length": len(content)}, content)

    def hang_up(self):
        self.close_connection = True
        return True


@contextmanager
def proxy(upstream_port, tls_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.upstream_port = upstream_port
        server.fault = lambda exchange: False
        server.handle_error = lambda *_: None  # Clients may hang up half-way.
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            other = {self.request: target, target: self.request}
            while True:
                for source in select.select(list(other), [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    other[source].sendall(data)


@contextmanager
def movable_address(target_port):
    """Yield what stands for a name in DNS: new connections go to its `target_port`, and open ones stay as they are."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as server:
        server.daemon_threads = True
        server.target_port = target_port
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
