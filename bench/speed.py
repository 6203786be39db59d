"""Time `warmbatch run` against vLLM and the machine's limit, taking turns in one run. Prints tables, draws a chart."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import workloads
from chart import bar_chart

HERE = Path(__file__).parent
VLLM_BLOCK_SIZE = 32  # Its default of 128 is slower.
# Holds our kernels, vLLM's and torch's libraries to what a processor without AVX-512 would run.
ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Setup(NamedTuple):
    model: str
    dtype: str
    share_of_rows: float
    names: Collection[str] = workloads.ALL
    variables: Mapping[str, str] = {}


SETUPS = {
    "135M float32": Setup(workloads.MODEL, "float32", 1, workloads.REFERENCE),
    "135M float32 AVX2": Setup(workloads.MODEL, "float32", 1, workloads.REFERENCE, ONLY_AVX2),
    "135M bfloat16": Setup(workloads.MODEL, "bfloat16", 1),
    "360M bfloat16": Setup("HuggingFaceTB/SmolLM2-360M-Instruct", "bfloat16", 1 / 3),
}


class Vllm:
    """vLLM in its own environment, set up as its CPU guide advises, and kept warm between workloads."""

    def __init__(self, home: Path, model: str, dtype: str) -> None:
        command = [home / "bin/python", HERE / "peer_vllm.py", dtype, str(VLLM_BLOCK_SIZE), model]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=self.environment(home), text=True, **pipes)
        self.version = self._reply()["ready"]

    @staticmethod
    def environment(home: Path) -> dict[str, str]:
        return os.environ | {
            "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{home.resolve() / 'lib/libiomp5.so'}",
            "VLLM_CPU_KVCACHE_SPACE": "6",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "ERROR",
        }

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


def time_warmbatch(workload: Path, dtype: str, *flags: object, vllm: Path | None = None) -> dict:
    """With `vllm`, in that environment."""
    python, variables = (vllm / "bin/python", Vllm.environment(vllm)) if vllm else (sys.executable, None)
    with tempfile.TemporaryDirectory() as folder:
        stats = Path(folder, "stats.json")
        own = ["-o", Path(folder, "out.jsonl"), "--stats", stats, "--dtype", dtype, "--device", "cpu", *map(str, flags)]
        subprocess.run([python, "-m", "warmbatch", "run", workload, *own], check=True, env=variables)
        return json.loads(stats.read_text())


@dataclass
class Timings:
    """One workload's, with an entry for each round."""

    limits: list[dict] = field(default_factory=list)
    ours: list[dict] = field(default_factory=list)
    vllm: list[dict] = field(default_factory=list)

    @property
    def seconds(self) -> list[float]:
        return [stats["seconds"]["run"] for stats in self.ours]

    @property
    def gain(self) -> float:
        return median(each["seconds"] for each in self.vllm) / median(self.seconds)


def measure(workload: Path, dtype: str, rounds: int, vllm: Vllm | None) -> Timings:
    timings, has_fixed_lengths = Timings(), workloads.rows(workload)[0]["body"]["ignore_eos"]
    for _ in range(rounds):
        timings.limits += [script("limit.py", dtype, workload)] if has_fixed_lengths else []
        timings.ours.append(time_warmbatch(workload, dtype))
        timings.vllm += [vllm.time(workload)] if vllm else []
    counts = {each["completion_tokens"] for each in (*timings.limits, *timings.vllm)}
    assert not has_fixed_lengths or counts == {each["tokens"]["completion"] for each in timings.ours}
    return timings


def column(timings: Timings, best_gflops: float) -> dict[str, str]:
    tokens, cells = timings.ours[0]["tokens"], {"warmbatch, seconds": spread(timings.seconds)}
    generated = f"{tokens['completion']:,}"
    if timings.vllm:
        cells["vLLM, seconds"] = spread([each["seconds"] for each in timings.vllm])
        cells["**Against vLLM**"] = f"**{timings.gain:.2f}\N{MULTIPLICATION SIGN}**"
        if (theirs := timings.vllm[0]["completion_tokens"]) != tokens["completion"]:
            generated += f" (vLLM {theirs:,})"
    if timings.limits:
        shares = (limit["limit_seconds"] / taken for limit, taken in zip(timings.limits, timings.seconds, strict=True))
        least = timings.limits[0]["flops"] / 1e9 / best_gflops
        cells["Share of each round's limit"] = f"{median(shares):.0%}"
        cells[f"Share of the limit at the run's best rate, {best_gflops} GFLOP/s"] = (
            f"{least / median(timings.seconds):.0%}"
        )
        assert tokens["prompt_computed"] == timings.limits[0]["distinct_prompt_tokens"]
    return cells | {"Prompt tokens computed": f"{tokens['prompt_computed']:,}", "Tokens generated": generated}


def spread(values: list[float]) -> str:
    middle = f"{median(values):.1f}"
    return f"{middle} ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else middle


def run_setup(setup: str, options: argparse.Namespace, folder: Path) -> dict[str, Timings]:
    model, dtype, share, names, variables = SETUPS[setup]
    with patch.dict(os.environ, variables):
        vllm, measured = options.vllm and Vllm(options.vllm, model, dtype), {}
        for name in options.workloads or names:
            bodies = [body | {"model": model} for body in workloads.ALL[name](options.data)]
            workload = workloads.write(folder / f"{name}.jsonl", bodies[: round(share * len(bodies))])
            measured[name] = measure(workload, dtype, options.rounds, vllm)
    if vllm:
        vllm.process.communicate()
        print(f"vLLM {vllm.version}")
    best = max((limit["peak_gflops"] for timings in measured.values() for limit in timings.limits), default=0)
    columns = [column(timings, best) for timings in measured.values()]
    print(f"| {setup} | {' | '.join(measured)} |\n|{'---|' * (len(measured) + 1)}")
    for label in columns[0]:
        print(f"| {label} | {' | '.join(cells.get(label, '') for cells in columns)} |", flush=True)
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--workloads", nargs="+", choices=workloads.ALL, help="for every setup, instead of its own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vllm-cpu")
    parser.add_argument("--chart", type=Path, help="an SVG file for the ratios to vLLM")
    options = parser.parse_args()
    if options.chart and not options.vllm:
        parser.error("--chart needs --vllm")
    with tempfile.TemporaryDirectory() as folder:
        measured = {setup: run_setup(setup, options, Path(folder)) for setup in options.setups}
    if options.chart:
        gains = {setup: {name: each.gain for name, each in own.items()} for setup, own in measured.items()}
        options.chart.write_text(bar_chart("Times as fast as vLLM", gains), encoding="utf-8")


if __name__ == "__main__":
    main()
