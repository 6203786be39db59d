"""Every Prometheus metric; docs/reference/fleet/metrics.md lists them."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmbatch.jobs.counters import Counters
from warmbatch_worker.profile import DeviceCounts
from warmbatch_worker.worker import Worker


class LabelledGauge:
    """A gauge whose labels come and go. A label that has gone reads 0."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._known: set[tuple[str, ...]] = set()

    def show(self, values: Mapping[tuple[str, ...], int]) -> None:
        self._known |= values.keys()
        for labels in self._known:
            self._gauge.labels(*labels).set(values.get(labels, 0))


class _Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"warmbatch_{name}", meaning, labels, registry=self.registry)

    def _counter(self, name: str, meaning: str, label: str, values: list[str]) -> Counter:
        counter = Counter(f"warmbatch_{name}", meaning, [label], registry=self.registry)
        for value in values:  # A rate needs the zero before the first event.
            counter.labels(value)
        return counter


class _CardCollector(Collector):
    """Reads what the worker's profile says of its card. An operation's label appears with its first fallback."""

    def __init__(self) -> None:
        self.worker: Worker | None = None

    def collect(self) -> Iterator[Metric]:
        profile = self.worker.profile if self.worker else None
        counts = profile.device_counts if profile else DeviceCounts()
        check = profile.self_check if profile else None
        yield CounterMetricFamily(
            "warmbatch_late_compilations", "Graphs compiled or recorded after the warm-up.", counts.late_compilations
        )
        fallbacks = CounterMetricFamily(
            "warmbatch_cpu_fallbacks", "Calls that Gaudi ran on the CPU.", labels=["operation"]
        )
        for operation, calls in counts.cpu_fallbacks.items():
            fallbacks.add_metric([operation], calls)
        yield fallbacks
        yield GaugeMetricFamily(
            "warmbatch_self_check_ratio",
            "The self-check's difference as a share of its tolerance.",
            check.difference / check.tolerance if check else 0,
        )


class WorkerMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.ready = self._gauge("worker_ready", "1 while the model is warm and takes shards.")
        self.info = self._gauge("worker_info", "What it serves.", "model", "model_version", "dtype", "engine", "device")
        self.startup = self._gauge("startup_seconds", "What each phase of the start-up took.", "phase")
        self.agreement = self._gauge(
            "fp8_agreement", "The share of the original's tokens that FP8 or int8 picks; else 1."
        )
        self.graphs = self._gauge("compiled_graphs", "Graphs that Gaudi compiled during the start-up.")
        self._card = _CardCollector()
        self.registry.register(self._card)
        self.open_shards = self._gauge("open_shards", "Shards that this worker holds.")
        self.open_samples = self._gauge("open_samples", "Answers that are running or waiting in the engine.")
        self.step = self._gauge("engine_step_seconds", "How long the current step has taken so far.")
        self.memory = self._gauge("device_memory_bytes", "The device's memory in use.")
        self.shards = self._counter(
            "shards", "Shards, by how they left.", "outcome", ["finished", "handed_back", "failed"]
        )
        self._rows = self._counter("rows", "Rows stored.", "outcome", ["succeeded", "failed"])
        self._tokens = self._counter(
            "tokens", "Tokens of stored rows.", "kind", ["prompt", "prompt_computed", "completion"]
        )

    def watch(self, model: str, worker: Worker) -> None:
        self._card.worker = worker
        profile = worker.profile
        self.info.labels(model, profile.version, profile.dtype, profile.engine, profile.device).set(1)
        for phase, seconds in profile.startup.items():
            self.startup.labels(phase).set(seconds)
        self.agreement.set(1 if profile.agreement is None else profile.agreement)
        self.graphs.set(profile.graphs or 0)
        self.open_samples.set_function(lambda: worker.open_samples)
        self.step.set_function(lambda: worker.step_seconds)
        self.memory.set_function(lambda: worker.memory().in_use)

    def count(self, counters: Counters) -> None:
        self._rows.labels("succeeded").inc(counters.succeeded)
        self._rows.labels("failed").inc(counters.failed)
        self._tokens.labels("prompt").inc(counters.prompt_tokens)
        self._tokens.labels("prompt_computed").inc(counters.prompt_computed)
        self._tokens.labels("completion").inc(counters.completion_tokens)


class ControllerMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.leading = self._gauge("controller_leading", "1 on the controller that is at work.")
        self.last_pass = self._gauge("controller_last_pass_timestamp_seconds", "When it last went through the jobs.")
        self.backlog = LabelledGauge(
            self._gauge("unfinished_shards", "Waiting and running shards of jobs that may run.", "model")
        )
        self.jobs = LabelledGauge(self._gauge("active_jobs", "Jobs that have not ended.", "model"))
        self.workers = LabelledGauge(
            self._gauge("workers", "Workers, and those that lately failed or were lost.", "model", "state")
        )
        self.schedule_failed = LabelledGauge(
            self._gauge("schedule_failed", "1 if its last run went wrong.", "schedule")
        )
        self.schedule_missed = LabelledGauge(
            self._gauge("schedule_missed_timestamp_seconds", "When it last missed or skipped a run.", "schedule")
        )
        self.ended = self._counter(
            "jobs_ended", "Jobs that it ended.", "state", ["completed", "failed", "expired", "cancelled"]
        )
