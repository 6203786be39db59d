"""Starts Python programs by forking a process that has already imported their libraries.

A new interpreter spends over a second on warmbatch's imports and several more on torch's, and the tests start hundreds.
A forked program is a real process all the same: it has its own arguments, environment and output, it can be frozen or
killed, and it ends as any Python program does. A test whose subject is what gets imported, when, or what an import
prints must use `subprocess` instead.

The server never starts a thread, which is what makes forking it safe.
"""

import atexit
import gc
import importlib
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

COMMAND = "warmbatch.__main__"

# What a server imports, besides the whole `warmbatch` package, for programs with a fake model and with a real one.
_CELERY = ("celery.app.amqp", "celery.apps.worker", "celery.worker.consumer", "kombu.transport.redis")
FAKE_MODEL = ("support.fleet_main", *_CELERY)
REAL_MODEL = ("numba", "transformers.models.llama.modeling_llama", *_CELERY)

# Variables that begin so are read during the imports. Programs that differ in one of them get different servers.
_READ_ON_IMPORT = ("HF_", "NUMBA_", "OMP_", "PYTHON", "SKEW", "XDG_")


@dataclass(frozen=True)
class _Program:
    module: str
    arguments: list[str]
    environment: dict[str, str]
    folder: Path
    stdout: Path
    stderr: Path


class ForkedProcess:
    """Calls a module's `main()` in a new process, and offers the part of `subprocess.Popen` that the tests use."""

    def __init__(self, module, arguments, *, stdout, stderr, env=None, preload=REAL_MODEL):
        environment = dict(os.environ if env is None else env)
        self.args = [module, *map(str, arguments)]
        self.returncode = None
        for path in (stdout, stderr):
            path.write_bytes(b"")
        early = frozenset(item for item in environment.items() if item[0].startswith(_READ_ON_IMPORT))
        self._server = _server(preload, early)
        program = _Program(module, self.args[1:], environment, folder=Path.cwd(), stdout=stdout, stderr=stderr)
        self.pid = self._server.ask(program)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:  # The server reaps it only when polled, so the id cannot have passed to another.
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()


def run_forked(*arguments, timeout=300):
    """Run `warmbatch` with a real model to its end, and return what `subprocess.run` would with captured text."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        with ForkedProcess(COMMAND, arguments, stdout=stdout, stderr=stderr) as process:
            process.wait(timeout)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.read_text(), stderr.read_text())


class _Server:
    """The tests' end of a fork server, which ends when they do."""

    def __init__(self, modules, variables):
        self._lock = threading.Lock()
        self._connection, theirs = Pipe()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_READ_ON_IMPORT)}
        tests = str(Path(__file__).parents[1])
        code = f"import sys; sys.path[0] = {tests!r}; from support.fork_server import serve; serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", code, str(theirs.fileno()), *modules],
            env=environment | dict(variables),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        atexit.register(self._stop)

    def ask(self, request):
        """Send a program to get its process id, or a process id to get its exit status (None while it runs)."""
        with self._lock:
            self._connection.send(request)
            return self._connection.recv()

    def _stop(self):
        self._process.kill()
        self._process.wait()


_server = cache(_Server)


def serve():
    """Be the server. In each forked child, this goes on to run the child's program."""
    descriptor, *modules = sys.argv[1:]
    _preload(modules)
    with Connection(int(descriptor)) as connection:
        program = _fork_on_request(connection)
    os.chdir(program.folder)
    os.environ.clear()
    os.environ.update(program.environment)
    for stream, path in ((sys.stdout, program.stdout), (sys.stderr, program.stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = [program.module, *program.arguments]
    importlib.import_module(program.module).main()


def _preload(modules):
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    for found in pkgutil.walk_packages(importlib.import_module("warmbatch").__path__, "warmbatch."):
        importlib.import_module(found.name)
    gc.freeze()  # Otherwise each child's collector would touch, and so copy, all the memory that they share.
    gc.enable()
    sys.stdout.flush()


def _fork_on_request(connection):
    """Answer requests until the tests end. Only a child returns, with the program that it is to run."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            sys.exit()
        if isinstance(request, _Program):
            if (pid := os.fork()) == 0:
                return request
            connection.send(pid)
        else:
            ended, status = os.waitpid(request, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if ended else None)
