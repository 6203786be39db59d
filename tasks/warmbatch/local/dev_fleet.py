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
from warmbatch.cli.output.terminal import print_message
from warmbatch.local.servers import Process, free_port, start_minio, start_redis
from warmbatch.storage.files.private import ignore_in_git, make_private_folder, write_private
from warmbatch_worker.errors import Refused, WarmbatchError

_BUCKET = "warmbatch"
_REWRITTEN = ("env", "redis.conf")
_LEFT_BY_A_TRIAL = ("lock", "redis.log")


def run_trial(folder: Path, models: list[str], workers: int, s3: bool, api_port: int | None) -> NoReturn:
    """`workers` is the number for each model."""
    children: dict[str, Process] = {}
    with on_signal(lambda _: sys.exit(0), also=[signal.SIGHUP]), ExitStack() as stack:

        def keep(name: str, process: Process) -> None:
            children[name] = process
            stack.callback(_stop, process)

        _occupy(folder, stack)
        port, password = free_port(), secrets.token_hex(16)
        keep("Redis", start_redis(folder, port, f"requirepass {password}"))
        variables = {"WARMBATCH_BROKER": f"redis://:{password}@127.0.0.1:{port}/0"}
        given_key = os.environ.get("WARMBATCH_API_KEY")
        variables["WARMBATCH_API_KEY"] = key = given_key or secrets.token_hex(24)
        if s3:
            keep("MinIO", start_minio(folder, port := free_port(), _BUCKET, password))
            variables |= _make_bucket(port, password)
        else:
            variables["WARMBATCH_STORE"] = str(folder / "store")
        api_port = api_port or free_port()
        inherited = {name: value for name, value in os.environ.items() if name != "WARMBATCH_PORT"}  # It is the API's.
        for name, arguments in _commands(models, workers, api_port).items():
            command = [sys.executable, "-m", "warmbatch", *arguments]
            keep(name, subprocess.Popen(command, env=inherited | variables, start_new_session=True))
        write_private(folder / "env", "".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
        stack.callback((folder / "env").unlink, missing_ok=True)
        print_message("The fleet is starting; Ctrl-C ends it. In another terminal:")
        print_message(f"    . {shlex.quote(str(folder / 'env'))}")
        print_message(
            f"    {shlex.quote(_program())} submit batch.jsonl --model {shlex.quote(models[0])} --wait -o out.jsonl"
        )
        address = f"http://127.0.0.1:{api_port}"
        if given_key:
            print_message(f"Watch it at {address}/, or give OpenAI's client {address}/v1, with your WARMBATCH_API_KEY.")
        else:
            print_message(f"Watch it at {address}/#key={key}")
            print_message(f"OpenAI's client takes {address}/v1, and the key in WARMBATCH_API_KEY={key}")
        while not (ended := [name for name, process in children.items() if process.poll() is not None]):
            time.sleep(0.2)
        raise WarmbatchError(f"{ended[0]} has ended, and so does the trial. The logs above and in {folder} say why.")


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
        if len(served) > 1:
            arguments.append(f"--threads={threads}")
    return commands


def _occupy(folder: Path, stack: ExitStack) -> None:
    try:
        make_private_folder(folder)
        names = {path.name for path in folder.iterdir()}
        if not names:
            ignore_in_git(folder)
        if (taken := names.intersection(_REWRITTEN)) and not names.issuperset(_LEFT_BY_A_TRIAL):
            raise Refused(f"A trial would overwrite {folder / min(taken)}; choose another --folder.")
        fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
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
