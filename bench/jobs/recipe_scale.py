"""Time and peak memory of `recipe run` with MinHash, at 100,000 and 1,000,000 accepted rows, on a faked model.

A tenth of its answers are too short for the filter, and about a tenth are near copies of others.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from common import BENCH
from common.fake_model import InstantModel, use_for_every_name
from warmbatch.cli import app
from warmbatch_worker.result import Answer, Choice, Success

RECIPE = """
name: scale
model: fake
rows: {rows}
sample: {{topic: [sea, sky, soil], number: {{range: [1, 1000000]}}}}
steps:
  - generate: {{column: text, prompt: "Fact {{{{ number }}}} about the {{{{ topic }}}}.", max_tokens: 1}}
  - filter: "text | length > 20"
  - dedupe: {{column: text, method: minhash}}
"""
WORDS = ["".join(random.Random(number).choices(string.ascii_lowercase, k=6)) for number in range(5000)]


class Writer(InstantModel):
    def to_result(self, request, sequences):
        kind, rest = request.seed % 10, request.seed // 10
        words = random.Random(rest % 1000 if kind == 1 else rest).choices(WORDS, k=2 if kind == 0 else 30)
        return Success([Answer([Choice(f"{' '.join(words)} {rest % 97}", "stop", 30)])], 8, 30, 8, 0.0)


def be_warmbatch() -> None:
    use_for_every_name(Writer())
    app.main()


def measure(rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        (recipe := Path(name, "recipe.yaml")).write_text(RECIPE.format(rows=rows))
        began, output = time.perf_counter(), Path(name, "out")
        process = subprocess.Popen([*BENCH, "recipe_scale", "recipe", "run", recipe, "-o", output])
        _, status, usage = os.wait4(process.pid, 0)
        seconds, peak = time.perf_counter() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        assert status == 0 and pq.ParquetDataset(output / "data").read(["number"]).num_rows == rows
        figures = json.loads((output / "_run.json").read_text())
    surplus = figures["steps"][-1]["rows"] / rows - 1
    print(f"{rows:,} rows: {seconds:.1f} s, {peak:.0f} MiB, {figures['rounds']} rounds, {surplus:.1%} beyond need")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    most = parser.parse_args().rows
    (few, _), (many, _) = measure(most // 10), measure(most)
    print(f"Ten times the rows take {many / few:.1f} times as long.")


if __name__ == "__main__":
    be_warmbatch() if sys.argv[1:2] == ["recipe"] else main()
