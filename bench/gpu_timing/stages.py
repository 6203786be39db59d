"""Runs a stage in a process of its own, which is killed at its deadline. That process starts in this module too."""

import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpu_timing.records import Note, Plan, StageTime

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [ROOT / "tasks", ROOT / "worker", ROOT / "bench"]
_EXIT_SECONDS = 3  # How long a killed process is waited for. One that hangs in the driver may never end.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    module: str
    weight: float = 1  # The stages that are left divide the time that is left by their weights.
    python: str = sys.executable
    sees_all_cards: bool = False


def run_stage(stage: Stage, plan: Plan, seconds: float) -> None:
    print(f"{stage.name}: at most {seconds:.0f} s", file=sys.stderr, flush=True)
    began = time.monotonic()
    told = json.dumps(asdict(replace(plan, deadline=began + seconds)))
    command = [stage.python, "-m", "gpu_timing.stages", stage.name, stage.module, told]
    try:
        process = subprocess.Popen(
            command, cwd=ROOT, env=_environment(stage), stdin=subprocess.DEVNULL, stdout=sys.stderr, process_group=0
        )
    except OSError as error:
        plan.report(Note(stage=stage.name, level="failure", text=str(error)))
        return
    status = None
    try:
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Whatever the stage has started may hold the card too.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
    if status:
        plan.report(Note(stage=stage.name, level="failure", text=f"Its process ended with status {status}."))
    plan.report(StageTime(stage=stage.name, seconds=time.monotonic() - began, is_cut_off=status is None))


def _environment(stage: Stage) -> dict[str, str]:
    variables = os.environ | _OFFLINE | {"PYTHONUNBUFFERED": "1"}
    paths = list(map(str, SOURCES))
    if stage.python == sys.executable:  # Another environment has its own libraries.
        paths += [str(Path(path).resolve()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    if not stage.sees_all_cards:  # The roofline is that of one card.
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return variables


@contextmanager
def failure_reported(plan: Plan, stage: str, subject: str = "") -> Iterator[None]:
    """Report an exception, and go on after the block."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        plan.report(Note(stage=stage, level="failure", text=f"{subject}{type(error).__name__}: {error}"))


class _WarningReporter(logging.Handler):
    def __init__(self, plan: Plan, stage: str) -> None:
        super().__init__(logging.WARNING)
        self._plan = plan
        self._stage = stage

    def emit(self, record: logging.LogRecord) -> None:
        is_from_library = not record.name.startswith("warmbatch")
        note = Note(stage=self._stage, level="warning", text=record.getMessage(), is_from_library=is_from_library)
        self._plan.report(note)


def report_warnings(plan: Plan, stage: str) -> None:
    """Report what this process logs as a warning or worse, and Python's warnings too."""
    logging.basicConfig(handlers=[logging.StreamHandler(), _WarningReporter(plan, stage)], force=True)
    logging.captureWarnings(True)


def main(name: str, module: str, told: str) -> None:
    plan = Plan(**json.loads(told))
    with failure_reported(plan, name):
        importlib.import_module(module).run(plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
