"""Time warmbatch on one NVIDIA card, beside the roofline, transformers and vLLM, and run the device tests.

It needs no network, no model and no data, runs from a checkout that is not installed, and ends within nine minutes.
docs/benchmarks.md has the method. The status is 1 if anything failed, or if warmbatch did not finish a workload.
"""

import argparse
import importlib.util
import json
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import workloads
from gpu_timing.records import Card, Plan, Work
from gpu_timing.report import Report
from gpu_timing.stages import ROOT, SOURCES, Stage, run_stage

_CLOSING_SECONDS = 15  # For the last process to die, and for the model's files to be deleted.
_ENGINES = ("warmbatch", "transformers", "vLLM")
_TEST_FOLDERS = ("tests/cuda", "tests/devices", "tests/engines")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and few rows, on the CPU if there is no card")
    parser.add_argument("--out", type=Path, help="a JSON file for all results, which is rewritten after each stage")
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        type=parse_setting,
        metavar="NAME=VALUE",
        help="the worker's options, such as quantize=fp8 or max_num_seqs=512",
    )
    parser.add_argument("--profile", choices=workloads.ALL, help="also list the top kernels of this workload")
    parser.add_argument("--workloads", nargs="+", choices=workloads.ALL, default=list(workloads.ALL))
    parser.add_argument("--skip", nargs="+", choices=[*map(str.lower, _ENGINES), "tests"], default=[])
    parser.add_argument("--tests", nargs="+", type=Path, metavar="PATH", help="look for device tests only there")
    parser.add_argument("--vllm", type=Path, metavar="ENVIRONMENT", help="one that has vLLM, if this one does not")
    parser.add_argument("--model-folder", type=Path, help="keep the model there, and use it again in the next run")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for the whole run")
    parser.add_argument("--seed", type=int, default=0, help="for the rows")
    options = parser.parse_args()
    if options.profile and options.profile not in options.workloads:
        parser.error("--profile must be among --workloads")
    return options


def parse_setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.replace("-", "_"), json.loads(value)
    except ValueError:
        return name.replace("-", "_"), value


def make_plan(options: argparse.Namespace, folder: Path) -> Plan:
    """Return the plan. A missing library or a mistaken setting ends the run here, before any time is spent."""
    sys.path[:0] = map(str, SOURCES)
    try:
        from warmbatch.models.worker_options import WorkerOptions
        from warmbatch_worker.errors import Refused
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; install bench/gpu_timing/requirements.txt as docs/benchmarks.md describes.")
    try:
        settings = WorkerOptions(**dict(options.set)).settings()
    except (Refused, TypeError) as error:
        sys.exit(f"--set: {error}")
    tests = options.tests or [ROOT / name for name in _TEST_FOLDERS if (ROOT / name).is_dir()]
    return Plan(
        folder=str(folder),
        model_folder=str((options.model_folder or folder / "model").resolve()),
        is_tiny=options.tiny,
        seed=options.seed,
        workloads=list(dict.fromkeys(options.workloads)),
        settings=dict(options.set),
        max_num_seqs=settings.max_num_seqs,
        has_fp8_weights=settings.fp8 is not None,
        has_fp8_cache=settings.kv_cache_dtype == "fp8",
        profile=options.profile,
        tests=[str(path.resolve()) for path in tests],
        device="cuda",
    )


def choose_stages(options: argparse.Namespace) -> list[Stage]:
    """Return the stages after the preparation. What one does not use of its time goes to those after it."""
    stages = {
        "warmbatch": Stage(name="warmbatch", module="gpu_timing.engines.ours", weight=7),
        "transformers": Stage(name="transformers", module="gpu_timing.engines.peer_transformers", weight=3),
    }
    if options.vllm or importlib.util.find_spec("vllm"):
        python = str(options.vllm.resolve() / "bin" / "python") if options.vllm else sys.executable
        stages["vllm"] = Stage(name="vLLM", module="gpu_timing.engines.peer_vllm", weight=4, python=python)
    stages["tests"] = Stage(name="device tests", module="gpu_timing.device_tests", weight=2, sees_all_cards=True)
    return [stage for name, stage in stages.items() if name not in options.skip]


def prepare(plan: Plan, deadline: float) -> Plan:
    """Measure the card and write the inputs. Return the plan with the device that was found."""
    run_stage(Stage(name="rates", module="gpu_timing.rates"), plan, (deadline - time.monotonic()) / 6)
    card = next((record for record in plan.reports() if isinstance(record, Card)), None)
    if card and card.device == "cpu":
        if not plan.is_tiny:
            sys.exit("torch finds no CUDA device; use --tiny to try the benchmark on a CPU.")
        plan = replace(plan, device="cpu")
    run_stage(Stage(name="inputs", module="gpu_timing.inputs"), plan, (deadline - time.monotonic()) / 2)
    return plan


def save_report(plan: Plan, engines: list[str], out: Path | None) -> Report:
    report = Report(plan, plan.reports(), engines)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(report.as_json(), indent=1) + "\n", encoding="utf-8")
    return report


def main() -> None:
    began = time.monotonic()
    options = parse_options()
    deadline = began + options.seconds - _CLOSING_SECONDS
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Then the running stage and the files go too.
    stages = choose_stages(options)
    engines = [stage.name for stage in stages if stage.name in _ENGINES]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        plan = prepare(make_plan(options, Path(folder)), deadline)
        if sum(isinstance(record, Work) for record in plan.reports()) < len(plan.workloads):
            stages = [stage for stage in stages if stage.name not in _ENGINES]  # They would have nothing to run.
        report = save_report(plan, engines, options.out)
        for at, stage in enumerate(stages):
            share = stage.weight / sum(each.weight for each in stages[at:])
            run_stage(stage, plan, share * (deadline - time.monotonic()))
            report = save_report(plan, engines, options.out)
        print(f"\n{report.markdown()}", flush=True)
    sys.exit(0 if report.is_success else 1)


if __name__ == "__main__":
    main()
