"""How far `plan`'s time is from a run's, on each workload, with only the other two as its history."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import workloads


def warmbatch(*arguments: object) -> bytes:
    return subprocess.run([sys.executable, "-m", "warmbatch", *arguments], stdout=subprocess.PIPE, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, taken = Path(name), {}
        workloads.main(options.data, folder)
        for each in workloads.REFERENCE:
            files = "-o", folder / "out.jsonl", "--stats", folder / "stats.json", "--store", folder / each
            warmbatch("run", folder / f"{each}.jsonl", *files, "--dtype", options.dtype)
            taken[each] = json.loads((folder / "stats.json").read_text())
        for each, stats in taken.items():
            for other in set(workloads.REFERENCE) - {each}:
                shutil.copytree(folder / other, folder / f"not-{each}", dirs_exist_ok=True)
            plan = json.loads(warmbatch("plan", folder / f"{each}.jsonl", "--store", folder / f"not-{each}", "--json"))
            assert plan["tokens"]["prompt_computed"] == stats["tokens"]["prompt_computed"]
            guess, seconds = plan["time"]["seconds"], stats["seconds"]["run"]
            print(f"{each}: {guess:.1f} s planned, {seconds:.1f} s taken, {guess / seconds - 1:+.0%}")


if __name__ == "__main__":
    main()
