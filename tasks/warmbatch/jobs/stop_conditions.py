"""Decides whether a job must end early."""

from warmbatch.jobs.flags import StopReason
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.survey import should_stop
from warmbatch.jobs.records import JobRecord, Manifest

ABANDONED = StopReason("failed", "Its submitter stopped before the input was stored, so no row ran; submit it again.")


def past_deadline(job: JobRecord, now: float) -> StopReason | None:
    if job.expires_at is None or now < job.expires_at:
        return None
    return StopReason("expired", "Its deadline passed. The finished rows are kept, and `retry` runs the rest.")


def failing_too_much(job: JobRecord, manifest: Manifest, progress: JobProgress) -> StopReason | None:
    if job.terms.max_failed is None:
        return None
    totals, rows = progress.totals, manifest.rows + manifest.kept.rows
    if not should_stop(totals.failed, rows, manifest.rows - totals.rows, job.terms.max_failed):
        return None
    return StopReason(
        "failed", f"Stopped early: {totals.failed:,} of {rows:,} rows failed, more than --max-failed allows."
    )


def over_budget(job: JobRecord, manifest: Manifest, progress: JobProgress) -> StopReason | None:
    budget = job.terms.token_budget
    if budget is None or (progress.totals - manifest.reused).tokens < budget:
        return None
    return StopReason(
        "expired", f"It spent its budget of {budget:,} tokens. The finished rows are kept, and `retry` runs the rest."
    )


def unmatched(reason: str, seconds: float) -> StopReason:
    return StopReason(
        "failed", f"No worker matched it for {seconds:,.0f} s: {reason}. Start one that does, and `retry`."
    )
