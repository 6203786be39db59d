"""Peak memory of `run` on a Parquet table of pictures, at 1,000 and 10,000 of them, with the model faked."""

import io
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from common import BENCH

GROUP_ROWS = 100  # As Hugging Face's `datasets` writes pictures.
SIZE = 512, 384


def noise(seed: int) -> bytes:
    """Return a JPEG of about 115 KB."""
    file = io.BytesIO()
    PIL.Image.frombytes("L", SIZE, random.Random(seed).randbytes(SIZE[0] * SIZE[1])).save(file, "JPEG")
    return file.getvalue()


def write_pictures(path: Path, rows: int) -> None:
    with pq.ParquetWriter(path, pa.schema({"picture": pa.binary()})) as writer:
        for start in range(0, rows, GROUP_ROWS):
            writer.write_table(pa.table({"picture": [noise(seed) for seed in range(start, start + GROUP_ROWS)]}))


def measure(rows: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        table, output = Path(folder, "in.parquet"), Path(folder, "out.parquet")
        write_pictures(table, rows)
        flags = "--model", "fake", "--image", "picture", "--prompt", "Describe it.", "-o", output
        began = time.perf_counter()
        process = subprocess.Popen([*BENCH, "job_layer", "run", table, *flags])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        assert status == 0 and pq.read_metadata(output).num_rows == rows
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{rows:,} pictures: {rows / seconds:,.0f} a second, {peak / 2**20:,.0f} MiB at peak", flush=True)
    return peak


if __name__ == "__main__":
    small, large = measure(1000), measure(10_000)
    print(f"Peak memory at ten times the pictures: {large / small:.2f}x")
