"""Checks a machine as `doctor` does, and then tries every engine and mode on it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from warmbatch.comparison.sample import Sample
from warmbatch.comparison.trials import rank, run_trials
from warmbatch.doctor import Finding, run_checks
from warmbatch.models.child_process import call_in_child
from warmbatch.models.engine_records import Trial
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.addresses import store_at
from warmbatch_worker.config.settings import WorkerSettings, changed_options
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.options import as_flag
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup.candidates import Candidate, candidates_for
from warmbatch_worker.startup.device_identity import device_name


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` has found. A report in JSON has these fields."""

    started_at: str
    model: str
    flags: str
    sample: str
    rows: int
    findings: list[Finding]
    trials: list[Trial] = field(default_factory=list)
    winner: Candidate | None = None
    is_complete: bool = False  # False in the report of a command that is still running, or was killed.

    @property
    def has_fault(self) -> bool:
        """Whether a check or an engine failed, or no engine answered a row."""
        failed_checks = [each for each in self.findings if each.state == "failed"]
        failed_trials = [each for each in self.trials if each.state in ("wrong", "failed")]
        return bool(failed_checks or failed_trials) or self.winner is None


def verify_machine(
    sample: Sample, options: WorkerOptions, store: str | None, broker: str | None, rounds: int
) -> Iterator[Verification]:
    """Yield all that is known after each step. The store keeps what the start-ups make, and no choice of engine."""
    models = sample.models
    settings = sample.settings
    try:
        findings, device = call_in_child(_examine, models.main.name, options, store, broker)
    except WarmbatchError as error:  # A driver can take the whole process with it.
        findings, device = [Finding("device", "failed", str(error))], None
    found = Verification(
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        model=models.main.name,
        flags=_flags_of(settings),
        sample=sample.source.name,
        rows=sample.rows,
        findings=findings,
    )
    yield found
    if device:
        cache = store_at(store if store and _has_passed("store", findings) else str(fresh_folder(settings.scratch_dir)))
        for trials in run_trials(sample, _candidates(sample, device), device, cache, rounds):
            found = replace(found, trials=trials)
            yield found
    yield replace(found, winner=next(iter(rank(found.trials)), None), is_complete=True)


def _examine(
    model: str, options: WorkerOptions, store: str | None, broker: str | None
) -> tuple[list[Finding], str | None]:
    """Return the findings of `doctor`, and the device's name if it opens."""
    findings = list(run_checks(model, options, store, broker))
    return findings, device_name(options.settings()) if _has_passed("device", findings) else None


def _has_passed(check: str, findings: list[Finding]) -> bool:
    return any(finding.check == check and finding.state == "ok" for finding in findings)


def _candidates(sample: Sample, device: str) -> list[Candidate]:
    """Add CUDA's graphs, which `auto` never takes because they shorten the default context."""
    candidates = candidates_for(sample.models, sample.settings, device)
    if device == "cuda" and sample.settings.static_shapes is None and Candidate("planned") in candidates:
        candidates.append(Candidate("planned", "static"))
    return candidates


def _flags_of(settings: WorkerSettings) -> str:
    """Return the worker's flags. Lists of words are left out, since vLLM's flags may hold a token."""
    given = changed_options(*settings.groups) | ({"quantize": settings.quantize} if settings.quantize else {})
    return " ".join(as_flag(name, "..." if isinstance(value, tuple) else value) for name, value in given.items())
