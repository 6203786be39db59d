"""A fleet on loopback for the benchmarks: real Valkey, MinIO and processes.

Run as a program, it is `warmbatch` with meters attached, which write JSON lines to the file in $METER.
$FAKE_STEP_SECONDS replaces the model.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
import redis

from common import BENCH
from common.fake_model import InstantModel, use_for_every_name
from warmbatch import Client
from warmbatch.cli import app
from warmbatch.fleet.controller.reconcile import Controller
from warmbatch.local.servers import free_port, start_minio, start_redis
from warmbatch.storage.s3.client import Bucket


def use_servers(redis_port: int, minio_port: int) -> None:
    """Point this process and its children at the servers, and create the bucket."""
    os.environ |= {
        "WARMBATCH_BROKER": f"redis://127.0.0.1:{redis_port}/0",
        "WARMBATCH_STORE": "s3://bench/store",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{minio_port}",
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    boto3.client("s3").create_bucket(Bucket="bench")


class Rig:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack, self._started = folder, stack, 0
        self._keep(start_redis(folder, redis_port := free_port()))
        self._keep(start_minio(folder, minio_port := free_port(), "benchmark", "benchmark"))
        use_servers(redis_port, minio_port)
        self.redis, self.client = redis.Redis("127.0.0.1", redis_port), Client()

    def start(self, *arguments: object, **variables: object) -> "Metered":
        self._started += 1
        variables["METER"] = meter = self.folder / f"{self._started}.meter"
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with meter.with_suffix(".log").open("w") as log:
            process = Metered([*BENCH, "rig", *map(str, arguments)], env=environment, stderr=log)
        process.meter = meter
        self._keep(process)
        return process

    def wait_for_workers(self, count: int) -> None:
        def are_ready() -> bool:
            workers = self.client.workers()
            assert not [worker.last_failure for worker in workers if worker.last_failure]
            return sum(worker.state == "ready" for worker in workers) == count

        until(are_ready)

    def _keep(self, process: subprocess.Popen) -> None:
        self._stack.enter_context(process)
        self._stack.callback(process.kill)


class Metered(subprocess.Popen):
    meter: Path

    def readings(self, kind: str) -> list[dict]:
        entries = map(json.loads, self.meter.read_text().split("\n")[:-1])
        return [entry for entry in entries if entry["kind"] == kind]

    def stop(self) -> None:
        self.terminate()
        self.wait()


@contextmanager
def rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield Rig(Path(folder), stack)


def until(condition: Callable[[], object], pause: float = 0.05) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(pause)


def count_s3_requests(note: Callable[[str], object]) -> None:
    with_retries = Bucket._with_retries

    def counted(bucket: Bucket, action: str, key: str, request: Callable) -> object:
        if request.func.__name__ != "_read":  # That one reads a reply's body.
            note(action)
        return with_retries(bucket, action, key, request)

    Bucket._with_retries = counted


class PacedModel(InstantModel):
    def step(self) -> list:
        time.sleep(float(os.environ["FAKE_STEP_SECONDS"]))
        return super().step()


def run_metered() -> None:
    meter = Path(os.environ["METER"]).open("w", buffering=1)  # noqa: SIM115

    def note(kind: str, **values: object) -> None:
        meter.write(json.dumps({"kind": kind, "at": time.time(), **values}) + "\n")

    def timed_pass(controller: Controller, dispatch: bool, reconcile: Callable = Controller.reconcile) -> bool:
        began = time.thread_time()
        is_busy = reconcile(controller, dispatch)
        note("pass", seconds=time.thread_time() - began)
        return is_busy

    Controller.reconcile = timed_pass
    count_s3_requests(lambda action: note("s3", action=action))
    if "FAKE_STEP_SECONDS" in os.environ:
        use_for_every_name(PacedModel())
    elif sys.argv[1] not in ("controller", "serve"):
        from warmbatch_worker.engines.planned.scheduler import Scheduler

        def counted_step(scheduler: Scheduler, schedule: Callable = Scheduler.schedule) -> object:
            step = schedule(scheduler)
            note("step", running=len(scheduler.running), admitted=len(step.admitted))
            return step

        Scheduler.schedule = counted_step
    app.main()


if __name__ == "__main__":
    run_metered()
