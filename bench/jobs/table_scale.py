"""Processor time and peak memory of `submit` and `results` on a Parquet table, at 500,000 and 5,000,000 rows.

Between the two, a faked model answers the job through the real shards and chunks.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from common.fake_model import InstantModel, worker_with
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.records import Manifest, read_job
from warmbatch.local.executor import run_shards
from warmbatch.local.servers import free_port, start_redis
from warmbatch.storage import keys, records
from warmbatch.storage.store.directory import DirectoryStore

GROUP_ROWS = 100_000


def write_tickets(path: Path, rows: int) -> None:
    with pq.ParquetWriter(path, pa.schema({"id": pa.int64(), "text": pa.string()})) as writer:
        for start in range(0, rows, GROUP_ROWS):
            ids = range(start, min(rows, start + GROUP_ROWS))
            texts = [f"Ticket {id * 7919 % rows}: I was charged twice last week. Could you look into it?" for id in ids]
            writer.write_table(pa.table({"id": ids, "text": texts}))


def answer(folder: Path) -> None:
    store = DirectoryStore(folder)
    job = read_job(store, next(store.folders(keys.JOBS)))
    manifest = records.require(store, keys.manifest(job.id), Manifest)
    worker = worker_with(InstantModel())
    run_shards(store, job, manifest, list(range(len(manifest.shard_rows))), worker, lambda _: None)
    assert finalize(store, job, time.time())


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds of processor time, and MiB."""
    process = subprocess.Popen([sys.executable, "-m", "warmbatch", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(rows: int, broker: str) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        table, store, output = (Path(name, each) for each in ("in.parquet", "store", "out.parquet"))
        write_tickets(table, rows)
        asking = "--prompt", "Name the topic: {{ text }}", "--id-column", "id", "--model", "fake"
        costs = {"submit": cost("submit", table, *asking, "--store", store, "--broker", broker)}
        answer(store)
        costs["results"] = cost("results", next((store / "jobs").iterdir()).name, "-o", output, "--store", store)
        written = pq.read_table(output, columns=["id", "completion_tokens"])
        assert written["id"].equals(pa.chunked_array([range(rows)])) and not written["completion_tokens"].null_count
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    most = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder, start_redis(Path(folder), port := free_port()) as redis:
        try:
            small, large = (measure(rows, f"redis://127.0.0.1:{port}") for rows in (most // 10, most))
        finally:
            redis.kill()
    for command in small:
        (few, light), (many, heavy) = small[command], large[command]
        print(f"{command}: {few:.1f} s and {light:.0f} MiB, then {many:.1f} s ({many / few:.1f}x) and {heavy:.0f} MiB")


if __name__ == "__main__":
    main()
