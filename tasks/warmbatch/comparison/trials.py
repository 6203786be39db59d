"""Runs each candidate on the sample, and ranks them.

Each trial has a process of its own, because Gaudi's mode and optimum-habana's patches hold for a whole process. This
process opens no device, so that each of them finds its cards free.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing

from warmbatch.comparison.sample import Sample
from warmbatch.local.workers.subprocess_worker import SubprocessWorker
from warmbatch.local.workers.worker import Assignment
from warmbatch.models.engine_records import Trial, TrialFigures
from warmbatch.storage.store.base import Store
from warmbatch.wording import row_count
from warmbatch_worker.errors import UnsuitableEngine, WarmbatchError, WrongAnswers
from warmbatch_worker.startup.candidates import Candidate

log = logging.getLogger(__name__)


def run_trials(
    sample: Sample, candidates: list[Candidate], device: str, cache: Store, rounds: int
) -> Iterator[list[Trial]]:
    """Let the candidates take turns, and after each turn yield one trial for each that has had any.

    `cache` gets their FP8 measurements and compiled graphs.
    """
    turns: dict[Candidate, list[Trial]] = {}
    for candidate in candidates * rounds:
        own = turns.setdefault(candidate, [])
        if all(trial.figures for trial in own):
            own.append(_run_trial(sample, candidate, device, cache))
            yield [_representative(trials) for trials in turns.values()]


def rank(trials: list[Trial]) -> list[Candidate]:
    """Return the candidates that may win, the fastest first.

    None may that failed more rows than another or has a shorter context. Speed is in generated tokens, so that
    shorter answers are no advantage.
    """
    finished = [(trial.candidate, trial.figures) for trial in trials if trial.figures and trial.figures.succeeded]
    best = max((_coverage(figures) for _, figures in finished), default=None)
    by_speed = sorted(finished, key=lambda each: (-each[1].tokens_per_second, each[1].seconds))
    return [candidate for candidate, figures in by_speed if _coverage(figures) == best]


def _coverage(figures: TrialFigures) -> tuple[int, int]:
    return figures.succeeded, figures.context or 0


def _representative(turns: list[Trial]) -> Trial:
    """Return the turn that went wrong, or else the median of those that answered the fewest rows."""
    finished = [(trial.figures, trial) for trial in turns if trial.figures]
    if len(finished) < len(turns):
        return turns[-1]
    fewest = min(figures.succeeded for figures, _ in finished)
    by_time = sorted((each for each in finished if each[0].succeeded == fewest), key=lambda each: each[0].seconds)
    return by_time[len(by_time) // 2][1]


def _run_trial(sample: Sample, candidate: Candidate, device: str, cache: Store) -> Trial:
    if reason := candidate.why_unsuitable(sample.models, sample.settings, device):
        return Trial(candidate, "skipped", reason)
    log.info(f"Trying {candidate} on {row_count(sample.rows)}.")
    try:
        return Trial(candidate, "ran", figures=_measure(sample, candidate, cache))
    except UnsuitableEngine as refusal:  # A model of an unlisted type shows that only as its worker starts.
        return Trial(candidate, "skipped", str(refusal))
    except (WarmbatchError, OSError) as error:  # A library that does not load raises the latter.
        log.warning(str(error))
        return Trial(candidate, "wrong" if isinstance(error, WrongAnswers) else "failed", str(error))


def _measure(sample: Sample, candidate: Candidate, cache: Store) -> TrialFigures:
    job = sample.new_job()
    assignment = Assignment(job.record, job.manifest, list(job.read_progress().unfinished_shards()), math.inf)
    with closing(SubprocessWorker(candidate.applied_to(sample.settings), cache, always_check=True)) as worker:
        worker.load(sample.models, later=[])
        began = time.perf_counter()
        report = worker.run(job.store, assignment, on_update=lambda _: None)
        seconds = time.perf_counter() - began
    summary = job.read_progress().summary()
    profile = report.profile
    first = min(summary.causes, key=lambda cause: cause.line or 0, default=None)
    return TrialFigures(
        self_check=profile.self_check,
        device_counts=profile.device_counts,
        startup_seconds=round(sum(profile.startup.values()), 3),
        seconds=seconds,
        succeeded=summary.counters.succeeded,
        failed=summary.counters.failed,
        first_failure=f"{sample.source.format.row_terms.unit} {first.line}: {first.message}" if first else None,
        generated_tokens=summary.counters.completion_tokens,
        peak_bytes=report.memory.peak,
        total_bytes=report.memory.total,
        context=profile.context,
    )
