"""What creating a batch costs, and how much of a core the controller takes, with few and with many active jobs."""

import argparse
import statistics
import time

import openai
import psutil
from msgspec.structs import replace

from fleet.api_scale import ROW, serve
from fleet.rig import Rig, rig, until
from warmbatch import Client
from warmbatch.concurrency import in_parallel
from warmbatch.fleet.redis import redis_keys
from warmbatch.jobs import flags
from warmbatch.jobs.records import Manifest, read_job, write_job
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import store_at

CREATES = 40
IDLE_SECONDS = 30


def fill(address: str, model: str, jobs: int) -> None:
    """With copies of one waiting job's records."""
    store = store_at(address)
    job = read_job(store, Client(address).submit([ROW], model=model).id)

    def copy(age: int) -> None:
        other = replace(job, id=records.new_id(job.created_at - age))
        write_job(store, other)
        records.write(store, keys.manifest(other.id), Manifest([1]))
        flags.put(store, other.id, flags.OPEN)

    list(in_parallel(copy, range(1, jobs)))


def share_of_core(process: psutil.Process, began: float, used_before: float) -> float:
    return (sum(process.cpu_times()[:2]) - used_before) / (time.monotonic() - began)


def time_create(client: openai.OpenAI, file_id: str) -> float:
    began = time.perf_counter()
    client.batches.create(input_file_id=file_id, endpoint="/v1/completions", completion_window="24h")
    return 1000 * (time.perf_counter() - began)


def measure(fleet: Rig, jobs: int, address: str) -> tuple[float, float, float]:
    """Return a create's milliseconds, and the controller's share of a core during the creates and without any."""
    model = f"waiting-{jobs}"
    fill(address, model, jobs)
    controller = fleet.start("controller", "--store", address)
    process = psutil.Process(controller.pid)
    until(lambda: fleet.redis.llen(redis_keys.backlog(model)) == jobs)
    client = serve(fleet, address)[0]
    content = b'{"custom_id": "a", "url": "/v1/completions", "body": {"model": "fake", "prompt": "a"}}\n'
    file_id = client.files.create(file=("batch.jsonl", content), purpose="batch").id

    start = time.monotonic(), sum(process.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    idle = share_of_core(process, *start)
    start = time.monotonic(), sum(process.cpu_times()[:2])
    times = []
    for _ in range(CREATES):
        times.append(time_create(client, file_id))
        time.sleep(0.25)
    busy = share_of_core(process, *start)
    controller.stop()
    return statistics.median(times), busy, idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--directory", action="store_true", help="keep the jobs in a directory instead of MinIO")
    options = parser.parse_args()
    with rig() as fleet:
        for jobs in (100, options.jobs):
            address = str(fleet.folder / str(jobs)) if options.directory else f"s3://bench/{jobs}"
            create, busy, idle = measure(fleet, jobs, address)
            print(
                f"{jobs:,} jobs: a create takes {create:.0f} ms; the controller {busy:.3f} cores, and idle {idle:.3f}"
            )


if __name__ == "__main__":
    main()
