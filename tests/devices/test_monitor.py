"""Late compilations and CPU fallbacks reach the log once, and the statistics and metrics with their counts."""

from collections import Counter

import msgspec
import pytest
from prometheus_client import generate_latest

from support.batches import completion
from support.workers import worker_for
from warmbatch.fleet.metrics import WorkerMetrics
from warmbatch.jobs.records import JobStart
from warmbatch_worker.devices.cpu import Cpu
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.profile import DeviceCounts
from warmbatch_worker.selfcheck.plain_model import PlainModel


@pytest.fixture
def slow_card(monkeypatch):
    """Return a function that makes each call of a method compile a graph, and run an operation on the CPU."""
    fallbacks = Counter()
    monkeypatch.setattr(Cpu, "compilations", lambda _: fallbacks.total())
    monkeypatch.setattr(Cpu, "cpu_fallbacks", lambda _: fallbacks.copy())

    def slow_down(owner, method, operation, only_if=lambda *_: True):
        original = getattr(owner, method)

        def call(*arguments):
            fallbacks.update([operation] if only_if(*arguments) else [])
            return original(*arguments)

        monkeypatch.setattr(owner, method, call)

    return slow_down


def test_a_run_logs_each_once_and_counts_them_all(run, slow_card):
    slow_card(PlannedEngine, "add", "sort", only_if=lambda _, sequences: sequences and sequences[0].prompt[0] == 7)
    outcome = run([completion([7, token]) for token in range(6)], "--shard-rows", 2)
    worker = outcome.stats["worker"]
    assert (worker["late_compilations"], worker["cpu_fallbacks"]) == (3, {"sort": 3})
    assert outcome.err.count("compiling graphs after its warm-up") == 1
    assert outcome.err.count("on the CPU, which is slow: sort") == 1
    assert "3, compiled after the warm-up" in outcome.err


def test_the_self_checks_rows_count_but_not_its_plain_pass(model_folder, slow_card):
    slow_card(PlainModel, "logprobs", "nonzero")
    slow_card(PlannedEngine, "add", "sort", only_if=lambda _, sequences: len(sequences) == 2)
    worker = worker_for(model_folder, always_check=True)
    assert worker.profile.device_counts == DeviceCounts(late_compilations=1, cpu_fallbacks={"sort": 1})
    metrics = WorkerMetrics()
    metrics.watch("model", worker)
    text = generate_latest(metrics.registry).decode()
    assert "warmbatch_late_compilations_total 1.0" in text
    assert 'warmbatch_cpu_fallbacks_total{operation="sort"} 1.0' in text
    start = JobStart(0.0, worker.profile)
    assert msgspec.json.decode(msgspec.json.encode(start), type=JobStart) == start
