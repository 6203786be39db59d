"""Takes a warm engine through the workloads, so that a slow or a failing one leaves time for the others."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpu_timing.records import Plan, Size, Timing
from gpu_timing.stages import failure_reported

_MARGIN_SECONDS = 3  # For an engine to stop and report before its process is killed.


class Result(NamedTuple):
    seconds: float
    tokens: int
    prompt_tokens: int
    is_complete: bool


# It runs the rows from an empty prefix cache, and gives up at the deadline if it can.
RunRows = Callable[[list[dict], float], Result]


def read_rows(plan: Plan, workload: str, size: Size) -> list[dict]:
    return json.loads(plan.rows_file(workload, size).read_text())


def time_workloads(plan: Plan, engine: str, run_rows: RunRows) -> None:
    """Run every workload once over, and then at full size for as long as the time lasts, the quickest first."""
    for workload in plan.workloads:
        _time(plan, engine, run_rows, workload, "warm-up", share=1)
    finished = []
    for at, workload in enumerate(plan.workloads):
        # It may take twice its even share, since the workloads differ and most need less.
        timing = _time(plan, engine, run_rows, workload, "once", share=2 / (len(plan.workloads) - at + 1))
        if timing.outcome == "finished":
            finished.append(timing)
    for timing in sorted(finished, key=lambda timing: timing.seconds):
        if 2 * timing.seconds < plan.seconds_left - _MARGIN_SECONDS:  # Otherwise it has no chance.
            _time(plan, engine, run_rows, timing.workload, "full", share=1)


def _time(plan: Plan, engine: str, run_rows: RunRows, workload: str, size: Size, share: float) -> Timing:
    bodies = read_rows(plan, workload, size)
    timing = Timing(engine=engine, workload=workload, size=size, rows=len(bodies), outcome="cut off")
    plan.report(timing)  # It stands if the process does not live to report again.
    if (seconds := share * (plan.seconds_left - _MARGIN_SECONDS)) <= 0:
        return timing
    timing = replace(timing, outcome="failed")
    with failure_reported(plan, engine, f"{workload}: "):
        result = run_rows(bodies, time.monotonic() + seconds)
        if result.is_complete:
            _check_tokens(bodies, result.tokens)
        timing = replace(
            timing,
            outcome="finished" if result.is_complete else "cut off",
            seconds=result.seconds,
            tokens=result.tokens,
            prompt_tokens=result.prompt_tokens,
        )
    plan.report(timing)
    print(f"{engine}, {workload}, {size}: {timing.outcome}, {timing.seconds or 0:.2f} s", file=sys.stderr)
    return timing


def _check_tokens(bodies: list[dict], tokens: int) -> None:
    expected = sum(body["max_tokens"] * body.get("n", 1) for body in bodies)
    if bodies[0]["ignore_eos"] and tokens != expected:
        raise ValueError(f"It generated {tokens:,} tokens, and the rows ask for {expected:,}.")
