"""`warmbatch up`: a fleet of child processes."""

import fcntl
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from warmbatch.cli.exits import on_signal
from warmbatch.cli.terminal import say
from warmbatch.local_servers import Process, free_port, start_minio, start_redis, write_private
from warmbatch_worker.errors import Refused, WarmbatchError

_BUCKET = "warmbatch"


def run_trial(folder: Path, model: str, workers: int, s3: bool, api_port: int | None) -> NoReturn:
    children: dict[str, Process] = {}
    with on_signal(lambda _: sys.exit(0), also=[signal.SIGHUP]), ExitStack() as stack:

        def keep(name: str, process: Process) -> None:
            children[name] = process
            stack.callback(_stop, process)

        _occupy(folder, stack)
        port, password = free_port(), secrets.token_hex(16)
        keep("Redis", start_redis(folder, port, f"requirepass {password}"))
        variables = {"WARMBATCH_BROKER": f"redis://:{password}@127.0.0.1:{port}/0"}
        if s3:
            keep("MinIO", start_minio(folder, port := free_port(), _BUCKET, password))
            variables |= _make_bucket(port, password)
        else:
            variables["WARMBATCH_STORE"] = str(folder / "store")
        threads = max(1, (psutil.cpu_count(logical=False) or 1) // workers)
        worker = ["worker", "--model", model, *(["--threads", str(threads)] if workers > 1 else [])]
        api_port = api_port or free_port()
        inherited = {name: value for name, value in os.environ.items() if name != "WARMBATCH_PORT"}  # It is the API's.
        for name, arguments in {
            "The controller": ["controller"],
            "The API": ["serve", "--model", model, "--port", str(api_port)],
            **{f"Worker {n + 1}": worker for n in range(workers)},
        }.items():
            command = [sys.executable, "-m", "warmbatch", *arguments]
            keep(name, subprocess.Popen(command, env=inherited | variables, start_new_session=True))
        write_private(folder / "env", "".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
        stack.callback((folder / "env").unlink, missing_ok=True)
        say("The fleet is starting; Ctrl-C ends it. In another terminal:")
        say(f"    . {shlex.quote(str(folder / 'env'))}")
        say(f"    {shlex.quote(_program())} submit batch.jsonl --model {shlex.quote(model)} --wait -o out.jsonl")
        say(f"Watch it at http://127.0.0.1:{api_port}/, or give OpenAI's client that address with v1 at its end.")
        while not (ended := [name for name, process in children.items() if process.poll() is not None]):
            time.sleep(0.2)
        raise WarmbatchError(f"{ended[0]} has ended, and so does the trial. The logs above and in {folder} say why.")


def _occupy(folder: Path, stack: ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(f"A trial is already running in {folder}; end it, or choose another --folder.") from None
    except OSError as error:
        raise Refused(f"Cannot use {folder}: {(error.strerror or '').lower()}; choose another --folder.") from error


def _make_bucket(port: int, password: str) -> dict[str, str]:
    """Returns the variables that lead to it."""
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


def _program() -> str:
    installed = Path(sys.executable).with_name("warmbatch")
    return str(installed) if installed.exists() else "warmbatch"


def _stop(process: Process) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
