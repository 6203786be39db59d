"""A whole fleet as child processes on loopback, to try it out. `warmbatch up` runs one."""

import fcntl
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from warmbatch.local.servers import Process, free_port, start_minio, start_redis
from warmbatch.storage.files.private import ignore_in_git, make_private_folder, write_private
from warmbatch_worker.errors import Refused, WarmbatchError

_BUCKET = "warmbatch"
_REWRITTEN = ("env", "redis.conf")
_LEFT_BY_A_FLEET = ("lock", "redis.log")


@dataclass(frozen=True)
class DevFleet:
    folder: Path
    env_file: Path  # It exports the variables that lead to the fleet.
    api_url: str
    generated_key: str | None  # The API's key, unless the user's own WARMBATCH_API_KEY serves.
    processes: dict[str, Process]  # By their names in messages.

    def watch(self) -> NoReturn:
        """Wait, and raise as soon as one of the processes has ended."""
        while True:
            for name, process in self.processes.items():
                if process.poll() is not None:
                    raise WarmbatchError(
                        f"{name} has ended, so the fleet stops. The logs above and in {self.folder} say why."
                    )
            time.sleep(0.2)


@contextmanager
def dev_fleet(
    folder: Path, models: list[str], *, workers_per_model: int, s3: bool, api_port: int | None
) -> Iterator[DevFleet]:
    """Start Redis, a store, a controller, the API and the workers. They are stopped when the block ends."""
    processes: dict[str, Process] = {}
    with ExitStack() as stack:

        def keep(name: str, process: Process) -> None:
            processes[name] = process
            stack.callback(_stop, process)

        _occupy(folder, stack)
        password = secrets.token_hex(16)
        redis_port = free_port()
        keep("Redis", start_redis(folder, redis_port, f"requirepass {password}"))
        variables = {"WARMBATCH_BROKER": f"redis://:{password}@127.0.0.1:{redis_port}/0"}
        given_key = os.environ.get("WARMBATCH_API_KEY")
        variables["WARMBATCH_API_KEY"] = given_key or secrets.token_hex(24)
        if s3:
            minio_port = free_port()
            keep("MinIO", start_minio(folder, minio_port, _BUCKET, password))
            variables |= _make_bucket(minio_port, password)
        else:
            variables["WARMBATCH_STORE"] = str(folder / "store")
        api_port = api_port or free_port()
        inherited = {name: value for name, value in os.environ.items() if name != "WARMBATCH_PORT"}  # It is the API's.
        for name, arguments in _commands(models, workers_per_model, api_port).items():
            command = [sys.executable, "-m", "warmbatch", *arguments]
            keep(name, subprocess.Popen(command, env=inherited | variables, start_new_session=True))
        env_file = folder / "env"
        write_private(env_file, "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()))
        stack.callback(env_file.unlink, missing_ok=True)
        yield DevFleet(
            folder=folder,
            env_file=env_file,
            api_url=f"http://127.0.0.1:{api_port}",
            generated_key=None if given_key else variables["WARMBATCH_API_KEY"],
            processes=processes,
        )


def _commands(models: list[str], workers: int, api_port: int) -> dict[str, list[str]]:
    """Return the arguments of each of our own processes, by its name in messages."""
    commands = {
        "The controller": ["controller"],
        "The API": ["serve", *(f"--model={model}" for model in models), f"--port={api_port}"],
    }
    served = [model for model in models for _ in range(workers)]
    threads = max(1, (psutil.cpu_count(logical=False) or 1) // len(served))
    for number, model in enumerate(served, 1):
        commands[f"Worker {number}, of {model},"] = arguments = ["worker", f"--model={model}"]
        if len(served) > 1:  # Each would otherwise take every core, and for embeddings every card.
            arguments += [f"--threads={threads}", "--data-parallel=1"]
    return commands


def _occupy(folder: Path, stack: ExitStack) -> None:
    """Lock the folder, unless another fleet runs in it or its files are someone else's."""
    try:
        make_private_folder(folder)
        names = {path.name for path in folder.iterdir()}
        if not names:
            ignore_in_git(folder)
        if (taken := names.intersection(_REWRITTEN)) and not names.issuperset(_LEFT_BY_A_FLEET):
            raise Refused(f"The fleet would overwrite {folder / min(taken)}; choose another --folder.")
        fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(f"A fleet is already running in {folder}; end it, or choose another --folder.") from None
    except OSError as error:
        raise Refused(f"Cannot use {folder}: {(error.strerror or '').lower()}; choose another --folder.") from error


def _make_bucket(port: int, password: str) -> dict[str, str]:
    """Create the store's bucket, and return the variables that lead to it."""
    import boto3

    endpoint = f"http://127.0.0.1:{port}"
    client = boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=_BUCKET, aws_secret_access_key=password)
    with suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=_BUCKET)
    return {
        "WARMBATCH_STORE": f"s3://{_BUCKET}/store",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": _BUCKET,
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_SESSION_TOKEN": "",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _stop(process: Process) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
