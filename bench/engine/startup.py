"""Time a whole one-token `warmbatch run` against a bare script that imports transformers and loads the same model."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common.workloads import MODEL, chat

BARE = f"from transformers import AutoModelForCausalLM; AutoModelForCausalLM.from_pretrained({MODEL!r})"
ROUNDS = 5


def timed(*arguments: object, **variables: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        batch = Path(folder, "batch.jsonl")
        batch.write_text(json.dumps({"custom_id": "1", "url": "/v1/chat/completions", "body": chat("Hi", 1)}))

        def ours(seed: int) -> float:  # Another seed is another job.
            flags = ["-o", Path(folder, "out.jsonl"), "--seed", seed, "--no-reuse"]
            return timed("-m", "warmbatch", "run", batch, *flags, NUMBA_CACHE_DIR=folder)

        timed("-c", BARE)
        first = ours(ROUNDS)
        rounds = [(timed("-c", BARE), ours(seed)) for seed in range(ROUNDS)]
    bare, usual = map(median, zip(*rounds, strict=True))
    print(f"bare script {bare:.1f} s; warmbatch {usual:.1f} s ({usual / bare:.2f}x)")
    print(f"first start on a machine, which compiles the kernels: {first:.1f} s ({first / bare:.2f}x)")


if __name__ == "__main__":
    main()
