"""The padded share of the static mode's arithmetic on the three workloads. Other flags go to `warmbatch run`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads
from speed import NAMES


def run(workload: Path, *flags: str) -> tuple[dict, list[str]]:
    output, stats = workload.with_suffix(".out"), workload.with_suffix(".stats")
    command = [sys.executable, "-m", "warmbatch", "run", workload, "-o", output, "--stats", stats, *flags]
    subprocess.run(command, check=True)
    bodies = (json.loads(line)["response"]["body"] for line in output.read_bytes().splitlines())
    return json.loads(stats.read_text()), [each["message"]["content"] for body in bodies for each in body["choices"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--compare", action="store_true", help="run the dynamic mode too")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.main(options.data, Path(folder))
        for name in NAMES:
            workload = Path(folder, f"{name}.jsonl")
            stats, answers = run(workload, "--static-shapes", *flags)
            share, computed = stats["worker"]["padded_share"], stats["tokens"]["prompt_computed"]
            print(f"{name}: {share:.1%} padding, {computed:,} prompt tokens computed", flush=True)
            if options.compare:
                same = sum(ours == theirs for ours, theirs in zip(answers, run(workload, *flags)[1], strict=True))
                print(f"{name}: {same} of {len(answers)} answers are the dynamic mode's", flush=True)


if __name__ == "__main__":
    main()
