"""A real S3 server on loopback, and a proxy that makes it misbehave."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ACCESS_KEY, SECRET_KEY = "test-access", "test-secret"


def program(name):
    """A missing server skips its tests on a developer's machine, and fails them in CI."""
    if found := shutil.which(name, path=os.pathsep.join([str(Path(sys.prefix, "servers/bin")), os.environ["PATH"]])):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see tests/run.sh")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def minio(folder):
    """Yields the port."""
    port = free_port()
    command = [program("minio"), "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(folder)}
    quiet = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=os.environ | settings | quiet, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, "MinIO did not start"
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster"):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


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
def proxy(upstream_port):
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.upstream_port, server.fault = upstream_port, lambda exchange: False
        server.handle_error = lambda *_: None  # Clients may hang up half-way.
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
