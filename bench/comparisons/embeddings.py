"""`warmbatch run --embed` against sentence-transformers at its best batch size, in float32, taking turns."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sentence_transformers import SentenceTransformer

from common.workloads import rows
from comparisons.speed import spread

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (4, 8, 16, 32, 64)


def texts_of(data: Path) -> list[str]:
    problems, tasks = rows(data / "gsm8k_test_300.jsonl"), rows(data / "self_instruct_seed_tasks.jsonl")
    pairs = [(p["question"], p["answer"]) for p in problems]
    pairs += [(task["instruction"], task["instances"][0]["output"]) for task in tasks]
    return [text for pair in pairs for text in pair]


def time_ours(texts: list[str], dtype: str) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        table, output, stats = (Path(folder, name) for name in ("in.parquet", "out.parquet", "stats.json"))
        pq.write_table(pa.table({"text": texts}), table)
        flags = "--embed", "text", "--truncate", "text", "--model", MODEL, "--dtype", dtype, "--device", "cpu"
        command = [sys.executable, "-m", "warmbatch", "run", table, "-o", output, "--stats", stats, *flags]
        subprocess.run(command, check=True)
        return json.loads(stats.read_text())["seconds"]["run"], np.array(pq.read_table(output)["embedding"].to_pylist())


def time_theirs(model: SentenceTransformer, texts: list[str], batch_size: int) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    vectors = model.encode(texts, batch_size=batch_size)
    return time.perf_counter() - began, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts, model = texts_of(options.data), SentenceTransformer(MODEL, device="cpu")
    model.encode(texts[:32])
    best = min(BATCH_SIZES, key=lambda size: time_theirs(model, texts, size)[0])
    seconds: dict[str, list[float]] = {"theirs": [], "float32": [], "bfloat16": []}
    cosines = {}
    for _ in range(options.rounds):
        took, theirs = time_theirs(model, texts, best)
        seconds["theirs"].append(took)
        for dtype in ("float32", "bfloat16"):
            took, ours = time_ours(texts, dtype)
            seconds[dtype].append(took)
            cosines[dtype] = (ours * theirs).sum(1).min()
    print(f"{len(texts)} texts; sentence-transformers at batch size {best}: {spread(seconds['theirs'])} s")
    for dtype, cosine in cosines.items():
        ratio = median(seconds["theirs"]) / median(seconds[dtype])
        print(f"warmbatch in {dtype}: {spread(seconds[dtype])} s, {ratio:.2f}x, lowest cosine {cosine:.6f}")


if __name__ == "__main__":
    main()
