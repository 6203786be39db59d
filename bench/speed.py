"""Time `warmbatch run` against vLLM, plain `generate()` and the machine's limit, taking turns in one run."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import workloads

HERE = Path(__file__).parent
NAMES = ("mixed", "fewshot", "samples")


class Vllm:
    """vLLM in its own environment, set up as its CPU guide advises, and kept warm between workloads."""

    def __init__(self, home: Path, tcmalloc: Path, dtype: str, block_size: int) -> None:
        settings = {
            "LD_PRELOAD": f"{tcmalloc}:{home / 'lib/libiomp5.so'}",
            "VLLM_CPU_KVCACHE_SPACE": "6",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "ERROR",
        }
        command = [home / "bin/python", HERE / "peer_vllm.py", dtype, str(block_size), workloads.MODEL]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=os.environ | settings, text=True, **pipes)
        self.version = self._reply()["ready"]

    def time(self, workload: Path) -> dict:
        print(workload, file=self.process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict:
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        sys.exit("vLLM ended early; its errors are above.")


def script(name: str, *arguments: object) -> dict:
    command = [sys.executable, HERE / name, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def time_warmbatch(workload: Path, dtype: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        stats = Path(folder, "stats.json")
        flags = ["-o", Path(folder, "out.jsonl"), "--stats", stats, "--dtype", dtype, "--device", "cpu"]
        subprocess.run([sys.executable, "-m", "warmbatch", "run", workload, *flags], check=True)
        return json.loads(stats.read_text())


@dataclass
class Timings:
    """One workload's, with an entry for each round."""

    limits: list[dict] = field(default_factory=list)
    ours: list[dict] = field(default_factory=list)
    vllm: list[float] = field(default_factory=list)
    generate: float = 0.0


def measure(workload: Path, options: argparse.Namespace, vllm: Vllm | None) -> Timings:
    timings = Timings()
    if options.generate:
        timings.generate = script("peer_generate.py", options.dtype, workload)["seconds"]
    for _ in range(options.rounds):
        timings.limits.append(limit := script("limit.py", options.dtype, workload))
        timings.ours.append(ours := time_warmbatch(workload, options.dtype))
        assert ours["tokens"]["completion"] == limit["completion_tokens"]
        if vllm:
            theirs = vllm.time(workload)
            assert theirs["completion_tokens"] == limit["completion_tokens"]
            timings.vllm.append(theirs["seconds"])
    return timings


def column(timings: Timings, peak_gflops: float) -> dict[str, str]:
    seconds, work = [stats["seconds"]["run"] for stats in timings.ours], timings.limits[0]
    computed = max(stats["tokens"]["prompt_computed"] for stats in timings.ours)
    cells = {"warmbatch, seconds": spread(seconds)}
    if timings.vllm:
        cells["vLLM, seconds"] = spread(timings.vllm)
        cells["**Against vLLM**"] = f"**{median(timings.vllm) / median(seconds):.2f}x**"
    if timings.generate:
        cells["Against `generate()`"] = f"{timings.generate / median(seconds):.0f}x"
    return cells | {
        f"Share of the limit ({peak_gflops} GFLOP/s)": f"{work['flops'] / 1e9 / peak_gflops / median(seconds):.0%}",
        "Prompt tokens computed, of distinct": f"{computed:,} of {work['distinct_prompt_tokens']:,}",
    }


def spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-generate", dest="generate", action="store_false", help="skip the slowest peer")
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vllm-cpu")
    parser.add_argument("--vllm-block-size", type=int, default=32)
    parser.add_argument("--tcmalloc", type=Path, default="libtcmalloc_minimal.so.4")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.main(options.data, Path(folder))
        vllm = options.vllm and Vllm(options.vllm.resolve(), options.tcmalloc, options.dtype, options.vllm_block_size)
        measured = [measure(Path(folder, f"{name}.jsonl"), options, vllm) for name in NAMES]
    if vllm:
        vllm.process.communicate()
        print(f"vLLM {vllm.version}")
    # The best rate of the whole run: one measured in a slow moment would flatter us.
    peak = max(limit["peak_gflops"] for timings in measured for limit in timings.limits)
    columns = [column(timings, peak) for timings in measured]
    print(f"| {options.dtype} | {' | '.join(NAMES)} |\n|---|---|---|---|")
    for label in columns[0]:
        print(f"| {label} | {' | '.join(cells[label] for cells in columns)} |")


if __name__ == "__main__":
    main()
