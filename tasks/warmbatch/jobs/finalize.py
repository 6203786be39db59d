"""The last part of a job's life: its end, its outputs and its final status. Each step may be repeated."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord, Unreachable
from warmbatch.jobs import flags
from warmbatch.jobs.chunks import WorkerIdentity
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.formats.batch_files import file_results
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.progress.incidents import read_incidents
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.reports import ShardReport, read_report, rows_by_worker
from warmbatch.jobs.progress.statistics import RunMeasurements, build_statistics, fleet_statistics
from warmbatch.jobs.progress.status import Shards, Status, ended_status, final_status
from warmbatch.jobs.progress.summary import FailureCause, ResultSummary
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.usage import record_usage
from warmbatch.storage import keys, records
from warmbatch.storage.expiry_queue import JOB_DELETIONS
from warmbatch.storage.store.base import Store
from warmbatch.teams.stored_bytes import forget_job_size, record_job_size
from warmbatch_worker.errors import Refused, WarmbatchError

_SHARDS_AT_ONCE = 8


def finalize(
    store: Store,
    job: JobRecord,
    now: float,
    local_run: RunMeasurements | None = None,
    *,
    announce: Callable[[Status], None] = lambda status: None,
) -> Status | None:
    """End a job that has all its rows or a stop reason, and return its final status.

    Return None if the job has to go on, or is deleted. A local run passes what it measured. It gets any error raised,
    because its user can mend the cause and run it again. On the fleet, an error that will not pass fails the job.
    `announce` is called at least once, whatever dies.
    """
    began = time.monotonic()
    status = final_status(store, job)
    if status is None and (status := _conclude(store, job, now, local_run)):
        status = replace(status, closed_at=now + time.monotonic() - began)
        store.create(keys.statistics(job.id), [records.encode_indented(status)])
    if purge_if_deleted(store, job.id) or status is None:
        return None
    record_usage(store, job, status, now)
    if not local_run:
        record_job_size(store, job.options.team, job.id)
        if not records.exists(store, keys.job(job.id)):  # It has just been deleted.
            forget_job_size(store, job.options.team, job.id)
    announce(status)
    if job.options.retention:
        JOB_DELETIONS.add(store, (status.ended_at or now) + job.options.retention, job.id)
    flags.remove(store, job.id, flags.OPEN)  # First: open and without its stop reason, it would run again.
    store.delete_all(keys.job_flags(job.id))
    return status


def end_job(store: Store, job: JobRecord, now: float) -> JobEnd | None:
    """Fix which chunks count as the job's results, as `finalize` does first. Return None if the job has to go on."""
    if end := records.read(store, keys.end(job.id), JobEnd):
        return end
    reason = flags.read_stop_reason(store, job.id)
    manifest = records.read(store, keys.manifest(job.id), Manifest)
    progress = JobProgress.from_store(store, job.id, manifest) if manifest else None
    if progress and progress.is_complete:  # Then a stop reason has come too late to matter.
        end = JobEnd(state="completed", ended_at=now, chunk_counts=progress.chunk_counts)
    elif reason:
        end = JobEnd(
            state=reason.state,
            ended_at=now,
            chunk_counts=progress.chunk_counts if progress else [],
            error=reason.error,
            code=reason.code,
            line=reason.line,
            decided_at=reason.at,
        )
    else:
        return None
    return records.create_if_absent(store, keys.end(job.id), end)


def _conclude(store: Store, job: JobRecord, now: float, local_run: RunMeasurements | None) -> Status | None:
    try:
        end = end_job(store, job, now)
        if end is None:
            return None
        if not end.chunk_counts:
            return _status_without_rows(store, job, end)
        status = _status_from_shards(store, job, end, local_run)
    except (CorruptRecord, Refused) as error:
        if local_run:
            raise
        return _status_without_rows(store, job, JobEnd(state="failed", ended_at=now, chunk_counts=[], error=str(error)))
    if failure := _write_outputs(store, job, now):
        return replace(status, state="failed", error=failure)
    return status


def _write_outputs(store: Store, job: JobRecord, now: float) -> str | None:
    """Write the outputs that were ordered with the job. Return why that failed, if another try would fail too."""
    try:
        if job.options.output:
            format_of_job(job).export(store, job, job.options.output, formula_guard=job.options.formula_guard)
        if job.output_seconds:
            file_results(store, job, now)
    except Unreachable:
        raise
    except CorruptRecord as error:
        return str(error)
    except Exception as error:
        cause = error if isinstance(error, WarmbatchError) else f"Cannot write the output ({type(error).__name__})."
        return f"{cause} The rows are safe: `warmbatch results` writes them."
    return None


def _status_without_rows(store: Store, job: JobRecord, end: JobEnd) -> Status:
    manifest = Manifest([])
    statistics = fleet_statistics(store, job, manifest, ResultSummary(), Counters(), end.ended_at)
    return ended_status(job, manifest, statistics, end, shards=Shards(), workers=[])


def _status_from_shards(store: Store, job: JobRecord, end: JobEnd, local_run: RunMeasurements | None) -> Status:
    manifest = records.require(store, keys.manifest(job.id), Manifest)
    chain = RetryChain(store, job)
    whole = ResultSummary()
    own = Counters()
    finished_shards = 0
    worker_seconds = 0.0
    rows_of_workers: Counter[WorkerIdentity] = Counter()
    summarize = partial(_summarize_shard, store, chain, manifest)
    for summary, report in in_parallel(summarize, chain.begun_shards, _SHARDS_AT_ONCE):
        whole.merge(summary)
        own += report.summary.counters
        worker_seconds += report.summary.worker_seconds
        if report.finished and report.chunks:
            finished_shards += 1
        for each in report.workers:
            rows_of_workers[WorkerIdentity(each.worker, each.device, each.model_version)] += each.rows
    if never_run := manifest.total_rows - whole.counters.rows:
        if not (placeholder := chain.placeholder):
            raise records.missing(keys.chunks(job.id))
        cause = FailureCause(code=placeholder.code, param=None, rows=never_run, line=None, message=placeholder.message)
        whole.merge(ResultSummary(Counters(failed=never_run), [cause]))
    if local_run:
        statistics = build_statistics(job, manifest.total_rows, whole, local_run, manifest.notes)
    else:
        statistics = fleet_statistics(store, job, manifest, whole, own, end.ended_at)
    repeated, incidents = read_incidents(store, job.id)
    shards = Shards(total=sum(1 for rows in manifest.shard_rows if rows), finished=finished_shards, repeated=repeated)
    status = ended_status(job, manifest, statistics, end, shards=shards, workers=rows_by_worker(rows_of_workers))
    return replace(status, worker_seconds=round(worker_seconds, 3), incidents=incidents)


def _summarize_shard(
    store: Store, chain: RetryChain, manifest: Manifest, shard: int
) -> tuple[ResultSummary, ShardReport]:
    """Return the summary of the shard's merged rows, and the last job's own report.

    The results themselves are read only where no report has the whole summary.
    """
    reports = [
        read_report(store, job.id, shard, manifest.shard_rows[shard], chunks=counts[shard])
        for job, counts in zip(chain.jobs, chain.chunk_counts, strict=True)
    ]
    begun = [report.summary for report in reports if report.chunks]
    if len(begun) == 1 and (begun[0].causes or not begun[0].counters.failed):
        return begun[0], reports[-1]
    summary = ResultSummary()
    for row, result, _ in chain.finished(shard):
        summary.count(row, result)
    return summary, reports[-1]
