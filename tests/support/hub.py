"""A stand-in for the Hub's API for datasets, as far as `huggingface_hub` needs it to read and to commit."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_test"


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if self.command == "POST" and not has_token:
            return self.reply(401, {"error": "Invalid username or password."})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        repository = self.server.repositories.get(match[1]) if match else None
        if not repository or (repository.private and not has_token):
            return self.reply(404, {"error": "Repository not found"}, X_Error_Code="RepoNotFound")
        match match[2]:
            case "tree":
                files = repository.files.items()
                return self.reply(200, [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in files])
            case "resolve":
                return self.download(repository, match[4])
            case "preupload":
                modes = [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
                return self.reply(200, {"files": modes})
            case "commit":
                return self.commit(match[1], repository, body)
        return self.reply(200, {"id": match[1], "sha": repository.sha, "private": repository.private})

    do_GET = do_HEAD = do_POST = answer

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        is_new = name not in self.server.repositories
        is_private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(is_private, {".gitattributes": b"*.parquet filter=lfs"}))
        self.reply(200 if is_new else 409, {"url": f"{self.server.url}/datasets/{name}"})

    def download(self, repository, name):
        if name not in repository.files:
            return self.reply(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        content = repository.files[name]
        return self.reply(200, content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=repository.sha)

    def commit(self, name, repository, body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        repository.commits += 1
        url = f"{self.server.url}/datasets/{name}/commit/{repository.sha}"
        self.reply(200, {"commitUrl": url, "commitOid": repository.sha})


@contextmanager
def mock_hub(cache, monkeypatch):
    """Point `huggingface_hub` in this process at a new server, and yield that one's repositories by name."""
    from huggingface_hub import constants, file_download, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Older releases keep a copy of it here.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.repositories
        server.shutdown()
