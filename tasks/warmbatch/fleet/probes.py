"""Serves /healthz, /readyz and /metrics for a worker or a controller."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from warmbatch_worker.errors import Refused

Check = Callable[[], str | None]  # A check returns what is wrong, or None.


def serve_probes(host: str, port: int, liveness: Check, readiness: Check, metrics: CollectorRegistry) -> None:
    checks = {"/healthz": liveness, "/readyz": readiness}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(200, encode(metrics), content_type)
            elif path in checks:
                problem = checks[path]()
                self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
            else:
                self._reply(404, b"Try /healthz, /readyz or /metrics.\n")

        def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Log nothing, because probes come every few seconds."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Ignore a client that has hung up."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise Refused(f"Cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host.") from error
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
