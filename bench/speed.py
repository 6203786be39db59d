"""Time `warmbatch run` against vLLM, plain `generate()` and the machine's limit, taking turns in one run."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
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


def measure(workload: Path, options: argparse.Namespace, vllm: Vllm | None) -> dict[str, str]:
    seconds = defaultdict(list)
    for _ in range(options.rounds):
        limit, ours = script("limit.py", options.dtype, workload), time_warmbatch(workload, options.dtype)
        assert ours["tokens"]["completion"] == limit["completion_tokens"]
        seconds["limit"].append(limit["limit_seconds"])
        seconds["ours"].append(ours["seconds"]["run"])
        if vllm:
            theirs = vllm.time(workload)
            assert theirs["completion_tokens"] == limit["completion_tokens"]
            seconds["vllm"].append(theirs["seconds"])
    own, plain = median(seconds["ours"]), script("peer_generate.py", options.dtype, workload)["seconds"]
    column = {"warmbatch, seconds": spread(seconds["ours"])}
    if vllm:
        column[f"vLLM {vllm.version}, seconds"] = spread(seconds["vllm"])
        column["**Against vLLM**"] = f"**{median(seconds['vllm']) / own:.2f}x**"
    computed, distinct = ours["tokens"]["prompt_computed"], limit["distinct_prompt_tokens"]
    return column | {
        "Against `generate()`": f"{plain / own:.1f}x",
        "Share of the machine's limit": f"{min(seconds['limit']) / own:.0%}",
        "Prompt tokens computed, of distinct": f"{computed:,} of {distinct:,}",
    }


def spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vllm-cpu")
    parser.add_argument("--vllm-block-size", type=int, default=32)
    parser.add_argument("--tcmalloc", type=Path, default="libtcmalloc_minimal.so.4")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.main(options.data, Path(folder))
        vllm = options.vllm and Vllm(options.vllm.resolve(), options.tcmalloc, options.dtype, options.vllm_block_size)
        columns = [measure(Path(folder, f"{name}.jsonl"), options, vllm) for name in NAMES]
    if vllm:
        vllm.process.communicate()
    print(f"| {options.dtype} | {' | '.join(NAMES)} |\n|---|---|---|---|")
    for label in columns[0]:
        print(f"| {label} | {' | '.join(column[label] for column in columns)} |")


if __name__ == "__main__":
    main()
