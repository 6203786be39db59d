"""`warmbatch serve` on Valkey and MinIO, with many stored jobs and with a large file.

It times polling and listing with 100 and with 10,000 jobs, taking turns, and measures the server's peak memory while
a 1 GB file goes up and down.
"""

import argparse
import hashlib
import os
import statistics
import time
from pathlib import Path

import openai
import psutil
from msgspec.structs import replace

from fleet.rig import Rig, rig, until
from warmbatch import Client
from warmbatch.concurrency import in_parallel
from warmbatch.jobs.progress.status import final_status
from warmbatch.jobs.records import read_job, write_job
from warmbatch.local.servers import free_port
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import store_at

KEY = "benchmark"
ROW = {"custom_id": "a", "url": "/v1/completions", "body": {"model": "fake", "prompt": "a"}}


def fill(address: str, jobs: int) -> list[str]:
    """With copies of one ended job's records."""
    (first := Client(address).submit([ROW])).cancel()
    store = store_at(address)
    job = read_job(store, first.id)
    status = final_status(store, job)

    def copy(age: int) -> str:
        write_job(store, other := replace(job, id=records.new_id(job.created_at - age)))
        store.create(keys.statistics(other.id), [records.encode_indented(replace(status, job=other.id))])
        return f"batch_{other.id}"

    return list(in_parallel(copy, range(1, jobs)))


def serve(fleet: Rig, address: str) -> tuple[openai.OpenAI, psutil.Process]:
    process = fleet.start(
        "serve", "--model", "fake", "--store", address, "--port", port := free_port(), WARMBATCH_API_KEY=KEY
    )
    until(lambda: "status page" in process.meter.with_suffix(".log").read_text())
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY), psutil.Process(process.pid)


def compare_sizes(fleet: Rig, sizes: tuple[int, int]) -> None:
    calls = {}
    for size in sizes:
        middle = fill(address := f"s3://bench/{size}", size)[size // 2]
        running, batches = Client(address).submit([ROW]).id, serve(fleet, address)[0].batches
        calls |= {
            ("Polling a batch that is not over", size): lambda b=batches, id=running: b.retrieve(id),
            ("Polling one that has ended", size): lambda b=batches, id=middle: b.retrieve(id),
            ("The first page of 20", size): batches.list,
            ("A page from the middle", size): lambda b=batches, id=middle: b.list(after=id),
        }
    times = {key: [] for key in calls}
    for _ in range(50):
        for key, call in calls.items():
            began = time.perf_counter()
            call()
            times[key].append(1000 * (time.perf_counter() - began))
    for name in dict.fromkeys(name for name, _ in calls):
        few, many = (statistics.median(times[name, size]) for size in sizes)
        print(f"{name}: {few:.1f} ms with {sizes[0]:,} jobs, {many:.1f} ms with {sizes[1]:,} ({many / few:.2f} times)")


def move_file(fleet: Rig, megabytes: int) -> None:
    (client, server), path, sent = serve(fleet, "s3://bench/files"), fleet.folder / "large", hashlib.md5()
    with path.open("wb") as file:
        for _ in range(megabytes):
            sent.update(block := os.urandom(10**6))
            file.write(block)

    def whole() -> str:
        with path.open("rb") as file:
            return client.files.create(file=file, purpose="batch").id

    def in_parts() -> str:
        return client.uploads.upload_file_chunked(file=path, mime_type="text/plain", purpose="batch").file.id

    for upload in (whole, in_parts):
        began, got = time.perf_counter(), hashlib.md5()
        with client.files.with_streaming_response.content(upload()) as reply:
            for block in reply.iter_bytes():
                got.update(block)
        assert got.digest() == sent.digest()
        peak = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 10**6
        seconds = time.perf_counter() - began
        print(
            f"{megabytes:,} MB up {upload.__name__.replace('_', ' ')} and down: {seconds:.0f} s, {peak:.0f} MB at peak"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments = parser.parse_args()
    with rig() as fleet:
        compare_sizes(fleet, (100, arguments.jobs))
        move_file(fleet, arguments.megabytes)


if __name__ == "__main__":
    main()
