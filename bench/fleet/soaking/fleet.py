"""A fleet on loopback, and the faults that can befall it."""

import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import redis

from common import BENCH
from fleet import echo
from fleet.rig import use_servers
from warmbatch import Client
from warmbatch.local.servers import free_port, start_minio, start_redis

LEASE_SECONDS = 4
TEAMS = ("search", "ads", "careless")  # Each one's key is its name.


class RedisAddress:
    """Leads each new connection to the primary, and leaves the old ones where they are, as a managed Redis does."""

    def __init__(self, primary: int) -> None:
        self.primary = primary
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            try:
                server = socket.create_connection(("127.0.0.1", self.primary))
            except OSError:
                client.close()
                continue
            for pair in ((client, server), (server, client)):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_pass_on, args=pair, daemon=True).start()


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    with source, suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Fleet:
    def __init__(self, folder: Path, stack: ExitStack, workers: int) -> None:
        self.folder = folder
        self._stack = stack
        self._redis = {port: self._start_redis(port) for port in (free_port(), free_port())}
        self._address = RedisAddress(next(iter(self._redis)))
        self._minio = self._keep(start_minio(folder, minio_port := free_port(), "benchmark", "benchmark"))
        use_servers(self._address.port, minio_port)
        os.environ["WARMBATCH_TIMINGS"] = f"submit_lease_seconds={LEASE_SECONDS}"
        (teams := folder / "teams.yaml").write_text("".join(f"{team}: {{keys: [{team}]}}\n" for team in TEAMS))
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        lease = ("--lease-seconds", LEASE_SECONDS)
        self._commands = [
            *[("worker", "--model", echo.MODEL, *lease)] * workers,
            *[("controller", *lease)] * 2,
            ("serve", "--model", echo.MODEL, "--teams", teams, "--port", self._port),
        ]
        self._processes = [self._start(number) for number in range(len(self._commands))]

    def client(self, team: str) -> Client:
        return Client(url=self.url, api_key=team)

    def ended_processes(self) -> list[str]:
        """Return the processes that have ended without being killed."""
        return [str(each.args[2]) for each in self._processes if each.poll() is not None]

    @property
    def faults(self) -> dict[Callable[[random.Random], None], int]:
        """Each fault with its weight."""
        return {
            self.kill: 5,
            self.freeze: 2,
            self.flush_redis: 2,
            self.restart_redis: 1,
            self.fill_redis: 1,
            self.fail_over: 1,
            self.pause_store: 1,
        }

    def kill(self, chance: random.Random) -> None:
        number = chance.randrange(len(self._processes))
        self._processes[number].kill()
        self._processes[number].wait()
        self._processes[number] = self._start(number)

    def freeze(self, chance: random.Random) -> None:
        _stop_for(chance.choice(self._processes), chance.uniform(0.1, 1.5) * LEASE_SECONDS)

    def flush_redis(self, _: random.Random) -> None:
        self._primary.flushall()

    def restart_redis(self, chance: random.Random) -> None:
        port = self._address.primary
        self._redis[port].kill()
        self._redis[port].wait()
        time.sleep(chance.uniform(0, 2))
        self._redis[port] = self._start_redis(port)

    def fill_redis(self, chance: random.Random) -> None:
        self._primary.config_set("maxmemory", 1)
        time.sleep(chance.uniform(0.2, 3))
        self._primary.config_set("maxmemory", 0)

    def fail_over(self, _: random.Random) -> None:
        """The new primary has whatever it had, which may be nothing or long out of date."""
        old = self._primary
        (self._address.primary,) = self._redis.keys() - {self._address.primary}
        self._primary.replicaof("NO", "ONE")
        old.replicaof("127.0.0.1", self._address.primary)

    def pause_store(self, chance: random.Random) -> None:
        _stop_for(self._minio, chance.uniform(0.2, 5))

    @property
    def _primary(self) -> redis.Redis:
        return redis.Redis("127.0.0.1", self._address.primary)

    def _start_redis(self, port: int) -> subprocess.Popen:
        folder = self.folder / f"redis-{port}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return self._keep(start_redis(folder, port))

    def _start(self, number: int) -> subprocess.Popen:
        command = [*BENCH, "echo", *map(str, self._commands[number])]
        with (self.folder / f"{command[2]}-{number}.log").open("a") as log:
            return self._keep(subprocess.Popen(command, stderr=log))

    def _keep(self, process: subprocess.Popen) -> subprocess.Popen:
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


def _stop_for(process: subprocess.Popen, seconds: float) -> None:
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)
