"""As much of the Hugging Face Hub as loading a model takes, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_hub(repository, folders, token, faults=None):
    """Serve one private repository with a folder for each revision. Yield the address and the paths requested.

    `faults` has, for a part of a path, a status to answer with, "hang up", "no repository", or "cut".
    The last sends half of the file.
    """
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in folders}
    requested = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            if repository not in self.path or self.headers["Authorization"] != f"Bearer {token}":
                return self.reply(401, {"X-Error-Code": "RepoNotFound"})
            fault = next((fault for part, fault in (faults or {}).items() if part in self.path), None)
            if fault == "hang up":
                return None
            if fault == "no repository":
                return self.reply(404, {"X-Error-Code": "RepoNotFound"})
            if isinstance(fault, int):
                return self.reply(fault, {})
            if not (match := re.fullmatch(rf"/{repository}/resolve/([^/]+)/(.+)", self.path)):
                return self.reply(200, {}, json.dumps(self.description()).encode())
            revision = next((name for name, commit in commits.items() if match[1] in (name, commit)), None)
            if revision is None:
                return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
            path, headers = folders[revision] / match[2], {"X-Repo-Commit": commits[revision]}
            if not path.exists():
                return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
            content = path.read_bytes()
            return self.reply(200, headers | {"ETag": hashlib.sha256(content).hexdigest()}, content, fault == "cut")

        do_HEAD = do_GET

        def description(self):
            revision = next((name for name, commit in commits.items() if commit in self.path), "main")
            root = folders[revision]
            paths = [path for path in sorted(root.rglob("*")) if path.is_file()]
            sizes = {path.relative_to(root).as_posix(): path.stat().st_size for path in paths}
            if "/tree/" in self.path:
                return [{"type": "file", "path": name, "size": size, "oid": "0" * 40} for name, size in sizes.items()]
            return {"id": repository, "sha": commits[revision], "siblings": [{"rfilename": name} for name in sizes]}

        def reply(self, status, headers, content=b"", is_cut=False):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[: len(content) // 2] if is_cut else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested
        finally:
            server.shutdown()
