"""The stage that times warmbatch's worker, which is started and fed as a job starts and feeds it."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from gpu_timing.records import Note, Plan, Started
from gpu_timing.rounds import Result, read_rows, time_workloads
from gpu_timing.stages import report_warnings
from gpu_timing.vocabulary import schema_answers
from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.jobs.shards import SHARD_ROWS
from warmbatch.models.resolve import warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.request import Request
from warmbatch_worker.result import Failure, RequestResult, Success
from warmbatch_worker.worker import RequestStream, Worker

ENGINE = "warmbatch"
_PROFILED_SECONDS = 10
_SCHEMA_ANSWERS = frozenset(schema_answers())


def run(plan: Plan) -> None:
    report_warnings(plan, ENGINE)
    worker = _start(plan)
    time_workloads(plan, ENGINE, partial(_run_rows, worker))
    if late := worker.profile.device_counts.late_compilations:
        plan.report(Note(stage=ENGINE, level="warning", text=f"{late} graphs were made after the warm-up."))
    if plan.profile:
        from gpu_timing.engines.kernels import report_kernels

        bodies = read_rows(plan, plan.profile, "full")
        report_kernels(plan, lambda: _run_rows(worker, bodies, time.monotonic() + _PROFILED_SECONDS))


def _start(plan: Plan) -> Worker:
    defaults = {"device": plan.device}
    if plan.device == "cpu":
        defaults["dtype"] = plan.dtype
    if plan.has_fp8_weights:  # How often random weights agree says nothing about a real model.
        defaults["min_agreement"] = 0.0
    options = WorkerOptions(**defaults | plan.settings)
    worker = warm_up(
        options.find_models(plan.model_folder),
        options.settings(),
        DirectoryStore(Path(plan.folder, "store")),
        on_phase=lambda phase: print(f"{ENGINE} starts: {phase}, with {plan.seconds_left:.0f} s left"),
        always_check=True,
    )
    profile = worker.profile
    facts = [
        f"the {profile.engine} engine in {profile.dtype}",
        *(f"{key}={value}" for key, value in plan.settings.items()),
    ]
    facts.append(f"{profile.graphs or 0} graphs")
    facts.append(f"started in {sum(profile.startup.values()):.0f} s")
    if check := profile.self_check:
        facts.append(f"self-check passed ({check.difference} against {check.tolerance})")
    if profile.agreement is not None:
        facts.append(f"FP8 agreement {profile.agreement:.1%}")
    plan.report(Started(engine=ENGINE, description=", ".join(facts), details=asdict(profile)))
    return worker


def _run_rows(worker: Worker, bodies: list[dict], deadline: float) -> Result:
    """Drive the engine on this thread, which has warmed it, while another one feeds it."""
    ordered = sorted(bodies, key=lambda body: body["messages"][0]["content"])  # A job sorts its rows when it is made.
    requests = [check_body(ChatBody, body).request(seed) for seed, body in enumerate(ordered)]
    worker.restart()
    worker.engine.reset()
    with ThreadPoolExecutor(1) as feeder:
        fed = feeder.submit(_feed, worker, requests, deadline)
        worker.serve()
    seconds, results = fed.result()
    successes = [_checked(result, requests[0].is_constrained) for result in results]
    return Result(
        seconds=seconds,
        tokens=sum(success.completion_tokens for success in successes),
        prompt_tokens=sum(success.prompt_tokens for success in successes),
        is_complete=len(successes) == len(requests),
    )


def _feed(worker: Worker, requests: list[Request], deadline: float) -> tuple[float, list[RequestResult]]:
    """Give each shard a stream and a thread as soon as the engine has room for it."""
    try:
        began = time.perf_counter()
        shards = []
        with ThreadPoolExecutor() as threads:
            for start in range(0, len(requests), SHARD_ROWS):
                if time.monotonic() > deadline or (stream := worker.open_stream()) is None:
                    break
                shards.append(threads.submit(_run_shard, stream, requests[start : start + SHARD_ROWS], deadline))
        seconds = time.perf_counter() - began
        worker.run_between_steps(lambda: None)  # By then the engine has dropped the rows that were given up.
        return seconds, [result for shard in shards for result in shard.result()]
    finally:
        worker.stop()


def _run_shard(stream: RequestStream, requests: list[Request], deadline: float) -> list[RequestResult]:
    try:
        stream.submit(enumerate(requests), today=0.0)
        results = stream.collect(deadline - time.monotonic())
        if stream.error:
            raise stream.error
        return list(results.values())
    finally:
        stream.close()


def _checked(result: RequestResult, is_constrained: bool) -> Success:
    if isinstance(result, Failure):
        raise ValueError(f"A row failed: {result.message}")
    text = result.answers[0].choices[0].text
    if is_constrained and text not in _SCHEMA_ANSWERS:
        raise ValueError(f"The answer {text!r} does not fit the schema.")
    return result
