import pytest

from support import servers
from support.fleet import Fleet


@pytest.fixture
def redis_server(tmp_path):
    with servers.Redis(tmp_path / "redis") as server:
        yield server


def running(folder, store, server, monkeypatch):
    with Fleet(folder, store, server) as fleet:
        for name, value in fleet.variables.items():
            monkeypatch.setenv(name, value)
        yield fleet


@pytest.fixture
def fleet(tmp_path, redis_server, s3, monkeypatch):
    """With no process yet, and its store in S3."""
    yield from running(tmp_path, f"{s3.url}/store", redis_server, monkeypatch)


@pytest.fixture
def local_fleet(tmp_path, redis_server, monkeypatch):
    """The same on a shared directory."""
    yield from running(tmp_path, tmp_path / "store", redis_server, monkeypatch)
