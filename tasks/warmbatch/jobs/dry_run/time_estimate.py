"""How long a job would take on one worker, from the statistics of earlier jobs."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.jobs.dry_run.token_count import TokenCount
from warmbatch.jobs.progress.status import Status
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store

_JOBS_READ = 200
_JOBS_USED = 10
_OUTPUT_COST = 1.5  # Of a generated token against one of a prompt: it also needs the output head, and a longer cache.


@dataclass(frozen=True)
class TimeEstimate:
    seconds: float  # With answers as long as the earlier ones.
    seconds_at_most: float  # With every answer at its limit.
    startup_seconds: float
    jobs: int  # How many earlier jobs it rests on.
    device: str


def estimate_time(store: Store, model: str, engine: str, dtype: str, count: TokenCount) -> TimeEstimate | None:
    """Return None if the store has no earlier job to go by."""
    earlier = _comparable_jobs(store, model, engine, dtype)
    if not earlier:
        return None
    usual_answer = sum(job.tokens.completion for job in earlier) / sum(job.rows.succeeded for job in earlier)
    likely_tokens = min(count.max_output_tokens, count.certain_output_tokens + usual_answer * count.open_rows)
    likely = _seconds(earlier, count.computed_tokens, likely_tokens)
    at_limit = _seconds(earlier, count.computed_tokens, count.max_output_tokens)
    newest = earlier[0]
    assert newest.worker
    return TimeEstimate(
        seconds=min(likely, at_limit),
        seconds_at_most=max(likely, at_limit),
        startup_seconds=newest.seconds.startup,
        jobs=len(earlier),
        device=newest.worker.device,
    )


def _comparable_jobs(store: Store, model: str, engine: str, dtype: str) -> list[Status]:
    """Return the jobs whose times cover all their rows, on the same kind of worker as the newest, newest first."""

    def read(job_id: str) -> Status | None:
        with suppress(CorruptRecord):
            return records.read(store, keys.statistics(job_id), Status)
        return None

    by_worker: dict[tuple[str, str, str], list[Status]] = {}
    for job in in_parallel(read, islice(store.folders(keys.JOBS), _JOBS_READ)):
        if job is None or job.worker is None:
            continue
        worker = job.worker
        is_fully_timed = job.tokens.prompt_computed and job.seconds.run and not job.rows.reused
        if is_fully_timed and job.model.name == model and worker.engine == engine and dtype in ("auto", worker.dtype):
            by_worker.setdefault((worker.device, worker.dtype, worker.variant), []).append(job)
    return next(iter(by_worker.values()), [])[:_JOBS_USED]


def _seconds(earlier: list[Status], prompt_tokens: float, output_tokens: float) -> float:
    """Scale the earlier jobs' times. A job weighs more the larger it was, and the closer its share of prefill."""
    work = prompt_tokens + _OUTPUT_COST * output_tokens
    weighted_seconds = 0.0
    weighted_work = 0.0
    for job in earlier:
        their_work = job.tokens.prompt_computed + _OUTPUT_COST * job.tokens.completion
        weight = 1 / (0.1 + abs(job.tokens.prompt_computed / their_work - prompt_tokens / max(1, work)))
        weighted_seconds += weight * job.seconds.run * max(1, len(job.workers))
        weighted_work += weight * their_work
    return round(work * weighted_seconds / weighted_work, 1)
