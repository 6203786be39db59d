"""`warmbatch run --rerank` and `--classify` against their libraries at the best batch size, in float32, in turns."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sentence_transformers import CrossEncoder
from transformers import pipeline

from common.workloads import rows
from comparisons.speed import spread

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH_SIZES = (4, 8, 32)

Library = Callable[[int], np.ndarray]  # It takes a batch size, and returns every row's outputs.


def time_ours(columns: dict[str, list[str]], flags: list[str], output_column: str) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        table, output, stats = (Path(folder, name) for name in ("in.parquet", "out.parquet", "stats.json"))
        pq.write_table(pa.table(columns), table)
        command = [sys.executable, "-m", "warmbatch", "run", table, "-o", output, "--stats", stats, "--device", "cpu"]
        subprocess.run([*command, *flags], check=True, capture_output=True)
        outputs = pq.read_table(output, columns=[output_column]).flatten()
        return json.loads(stats.read_text())["seconds"]["run"], np.stack(outputs.columns, 1)


def time_theirs(library: Library, batch_size: int) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    outputs = library(batch_size)
    return time.perf_counter() - began, outputs


def compare(name: str, library: Library, ours: Callable[[], tuple[float, np.ndarray]], rounds: int) -> None:
    best = min(BATCH_SIZES, key=lambda size: time_theirs(library, size)[0])
    their_seconds, our_seconds = [], []
    for _ in range(rounds):
        took, expected = time_theirs(library, best)
        their_seconds.append(took)
        took, outputs = ours()
        our_seconds.append(took)
    print(f"{len(expected)} rows; {name} at batch size {best}: {spread(their_seconds)} s")
    ratio = median(their_seconds) / median(our_seconds)
    print(f"warmbatch: {spread(our_seconds)} s, {ratio:.2f}x, largest difference {abs(outputs - expected).max():.1e}")


def compare_reranking(data: Path, rounds: int) -> None:
    """Score each of 50 questions against six answers."""
    problems = rows(data / "gsm8k_test_300.jsonl")
    queries = [problems[number // 6]["question"] for number in range(len(problems))]
    documents = [problem["answer"] for problem in problems]
    pairs = list(zip(queries, documents, strict=True))
    model = CrossEncoder(RERANKER, device="cpu")
    model.predict(pairs[:8])
    flags = ["--model", RERANKER, "--rerank", "query", "document", "--truncate", "document"]
    compare(
        "CrossEncoder.predict",
        lambda batch_size: model.predict(pairs, batch_size=batch_size)[:, None],
        lambda: time_ours({"query": queries, "document": documents}, flags, "score"),
        rounds,
    )


def compare_classification(data: Path, rounds: int, *, is_sorted: bool) -> None:
    """The pipeline does not sort its texts. A user who sorts them by length spares it most padding."""
    problems, tasks = rows(data / "gsm8k_test_300.jsonl"), rows(data / "self_instruct_seed_tasks.jsonl")
    texts = [problem["question"] for problem in problems] + [task["instruction"] for task in tasks]
    random.Random(0).shuffle(texts)
    if is_sorted:
        texts.sort(key=len)
    classify = pipeline("text-classification", CLASSIFIER, device="cpu", top_k=None, truncation=True)
    classify(texts[:8])

    def probabilities(batch_size: int) -> np.ndarray:
        by_label = [{each["label"]: each["score"] for each in row} for row in classify(texts, batch_size=batch_size)]
        return np.array([[row["NEGATIVE"], row["POSITIVE"]] for row in by_label])

    flags = ["--model", CLASSIFIER, "--classify", "text", "--truncate", "text"]
    name = "transformers' pipeline" + (", on sorted texts," if is_sorted else "")
    compare(name, probabilities, lambda: time_ours({"text": texts}, flags, "probabilities"), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compare_reranking(options.data, options.rounds)
    for is_sorted in (False, True):
        compare_classification(options.data, options.rounds, is_sorted=is_sorted)


if __name__ == "__main__":
    main()
