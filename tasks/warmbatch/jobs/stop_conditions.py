"""The conditions under which a job stops before its last row.

They are the same wherever a job runs, but what follows differs. The fleet stores a `StopReason` and finalizes the job,
and a retry runs the rest. A local run just returns, and the same command resumes the job.
"""

import math

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.flags import StopReason
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import JobRecord, Manifest

_WORTH_STOPPING_ROWS = 100  # With fewer rows left, a whole output is worth more than the time saved.
_RETRY_HINT = "The finished rows are kept, and `retry` runs the rest."

ABANDONED = StopReason("failed", "Its submitter stopped before the input was stored, so no row ran; submit it again.")


def has_too_many_failures(max_failed: float | None, manifest: Manifest, counters: Counters) -> bool:
    if max_failed is None or manifest.rows - counters.rows <= _WORTH_STOPPING_ROWS:
        return False
    return counters.failed / manifest.total_rows > max_failed


def tokens_left(token_budget: int | None, manifest: Manifest, counters: Counters) -> float:
    """Return what is left of the budget. Results that came from another job cost nothing."""
    return math.inf if token_budget is None else token_budget - (counters - manifest.reused).tokens


def failing_too_much(job: JobRecord, manifest: Manifest, progress: JobProgress) -> StopReason | None:
    counters = progress.counters
    if not has_too_many_failures(job.options.max_failed, manifest, counters):
        return None
    failed = f"{counters.failed:,} of {manifest.total_rows:,} rows failed"
    return StopReason("failed", f"Stopped early: {failed}, more than the allowed share of {job.options.max_failed:g}.")


def over_budget(job: JobRecord, manifest: Manifest, progress: JobProgress) -> StopReason | None:
    if tokens_left(job.options.token_budget, manifest, progress.counters) > 0:
        return None
    return StopReason("expired", f"It spent its budget of {job.options.token_budget:,} tokens. {_RETRY_HINT}")


def past_deadline(job: JobRecord, now: float) -> StopReason | None:
    if job.expires_at is None or now < job.expires_at:
        return None
    return StopReason("expired", f"Its deadline passed. {_RETRY_HINT}")


def unmatched(mismatch: str, seconds: float) -> StopReason:
    message = f"No worker matched it for {seconds:,.0f} s: {mismatch}. Start one that does, and `retry`."
    return StopReason("failed", message)
