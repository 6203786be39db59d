import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from warmbatch.formats.images import web


class _Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path] += 1
        reply = self.server.replies.get(self.path, 404)
        body = reply if isinstance(reply, bytes) else b""
        self.send_response({bytes: 200, str: 302}.get(type(reply), reply))
        if isinstance(reply, str):
            self.send_header("Location", reply)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """Yield a web server. Each of its `replies` is a body, an address to redirect to, or a status."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(web, "_PAUSES_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), _Pictures) as server:
        server.replies = {}
        server.requests = Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
