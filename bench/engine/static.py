"""The padded share of the static mode's arithmetic on the three workloads. Other flags go to `warmbatch run`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import BENCH, workloads


def run_without_warm_up() -> None:
    """A CPU compiles nothing, and takes many minutes over the largest shapes. The job's own shapes stay the same."""
    from warmbatch.cli.app import main
    from warmbatch_worker.engines.planned.static.backend import StaticBackend

    StaticBackend.warm_up = lambda _: None
    main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.main(options.data, Path(folder))
        for name in workloads.REFERENCE:
            files = (
                Path(folder, f"{name}.jsonl"),
                "-o",
                Path(folder, "out.jsonl"),
                "--stats",
                Path(folder, "stats.json"),
            )
            subprocess.run([*BENCH, "static", "run", *files, "--static-shapes", *flags], check=True)
            stats = json.loads(files[-1].read_text())
            share, computed = stats["worker"]["padded_share"], stats["tokens"]["prompt_computed"]
            print(f"{name}: {share:.1%} padding, {computed:,} prompt tokens computed", flush=True)


if __name__ == "__main__":
    run_without_warm_up() if sys.argv[1:2] == ["run"] else main()
