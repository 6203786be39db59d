"""Starts Redis and MinIO on loopback, for a development fleet."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from warmbatch.storage.files.private import make_private_folder, write_private
from warmbatch_worker.errors import Refused

Process = subprocess.Popen[bytes]

_START_SECONDS = 60
_PACKAGES = {"valkey-server": "valkey-server", "minio": "minio-server"}


def find_program(*names: str) -> str:
    """Return the path of the first that is installed. `setup.sh` puts them into the virtual environment."""
    path = os.pathsep.join([str(Path(sys.prefix, "servers/bin")), os.environ.get("PATH", "")])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    raise Refused(f"This needs {' or '.join(names)} on the PATH; conda-forge has it as {_PACKAGES[names[0]]}.")


def free_port() -> int:
    """Return a loopback port for a server that is about to start.

    Closing a connection from the server's side leaves the port in TIME_WAIT. For that minute the kernel hands it to
    nobody else, while a server that asks for it by number, with SO_REUSEADDR as they all do, still gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


def start_redis(folder: Path, port: int, *settings: str) -> Process:
    """Start Redis with these lines of configuration. They go through a file, to keep a password out of `ps`."""
    lines = ["bind 127.0.0.1", f"port {port}", 'save ""', *settings]
    write_private(folder / "redis.conf", "".join(f"{line}\n" for line in lines))
    command = [find_program("valkey-server", "redis-server"), "redis.conf"]
    if any(line.startswith("sentinel ") for line in settings):
        command.append("--sentinel")
    return _start(command, {}, folder / "redis.log", lambda: socket.create_connection(("127.0.0.1", port)).close())


def start_minio(folder: Path, port: int, user: str, password: str) -> Process:
    make_private_folder(folder / "minio")
    command = [find_program("minio"), "server", "minio", "--address", f"127.0.0.1:{port}", "--quiet"]
    login = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    quiet = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    health = f"http://127.0.0.1:{port}/minio/health/cluster"
    return _start(command, login | quiet, folder / "minio.log", lambda: direct.open(health, timeout=5).close())


def _start(command: list[str], variables: dict[str, str], log: Path, probe: Callable[[], None]) -> Process:
    with log.open("ab") as output:
        # In a session of its own, so that Ctrl-C reaches it only through us, after its clients have gone.
        process = subprocess.Popen(
            command, cwd=log.parent, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                probe()
                return process
            time.sleep(0.02)
        raise Refused(f"{Path(command[0]).name} did not start; {log} says why.")
    except BaseException:
        process.kill()
        process.wait()
        raise
