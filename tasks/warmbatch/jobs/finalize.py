"""Takes a submitted job from its last chunk, or a verdict, to its final status. Each step may be repeated."""

import time
from collections import Counter
from functools import partial

from msgspec.structs import replace

from warmbatch.concurrency import in_parallel
from warmbatch.jobs import flags
from warmbatch.jobs.chunks import WorkerIdentity
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.formats.batch_files import file_results
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.reports import ShardReport, read_report, rows_by_worker
from warmbatch.jobs.progress.statistics import fleet_statistics
from warmbatch.jobs.progress.status import Shards, Status, ended_status, final_status
from warmbatch.jobs.progress.summary import FailureCause, ResultSummary
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.usage import note_usage
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import CorruptRecord, Refused, Unreachable, WarmbatchError


def finalize(store: Store, job: JobRecord, now: float) -> Status | None:
    """None if the job has rows left and no verdict, or is deleted."""
    began, status = time.monotonic(), final_status(store, job)
    if status is None and (status := _conclude(store, job, now)):
        status = replace(status, closed_at=now + time.monotonic() - began)
        store.create(keys.statistics(job.id), [status.to_json()])
    if purge_if_deleted(store, job.id) or status is None:
        return None
    note_usage(store, job, status)
    if job.terms.retention:
        store.create(keys.due((status.ended_at or now) + job.terms.retention, job.id), [])
    flags.remove(store, job.id, flags.OPEN)  # First: open and without its verdict, it would run again.
    store.delete_all(keys.marks(job.id))
    return status


def _conclude(store: Store, job: JobRecord, now: float) -> Status | None:
    try:
        if (end := records.read(store, keys.end(job.id), JobEnd) or _end(store, job, now)) is None:
            return None
        if not end.chunk_counts:
            return _without_rows(store, job, end)
        status = _sum_up(store, job, end)
    except (CorruptRecord, Refused) as error:
        return _without_rows(store, job, JobEnd("failed", now, [], str(error)))
    try:
        if job.terms.output:
            format_of_job(job).export(store, job, job.terms.output, formula_guard=job.terms.formula_guard)
        if job.output_seconds:
            file_results(store, job, now)
    except Unreachable:
        raise
    except CorruptRecord as error:
        return replace(status, state="failed", error=str(error))
    except Exception as error:  # Another try would fail in the same way, for ever.
        cause = error if isinstance(error, WarmbatchError) else f"Cannot write the output ({type(error).__name__})."
        return replace(status, state="failed", error=f"{cause} The rows are safe: `warmbatch results` writes them.")
    return status


def _end(store: Store, job: JobRecord, now: float) -> JobEnd | None:
    verdict = flags.read_stop_reason(store, job.id)
    manifest = records.read(store, keys.manifest(job.id), Manifest)
    found = manifest and JobProgress.from_store(store, job.id, manifest)
    if found and found.is_complete:  # Then a verdict has come too late to matter.
        end = JobEnd("completed", now, found.chunk_counts)
    elif verdict:
        end = JobEnd(
            verdict.state,
            now,
            found.chunk_counts if found else [],
            verdict.error,
            verdict.code,
            verdict.line,
            verdict.at,
        )
    else:
        return None
    return records.create_if_absent(store, keys.end(job.id), end)


def _without_rows(store: Store, job: JobRecord, end: JobEnd) -> Status:
    manifest = Manifest([])
    statistics = fleet_statistics(store, job, manifest, ResultSummary(), Counters(), end.ended_at)
    return ended_status(job, manifest, statistics, end, shards=Shards(), workers=[])


def _sum_up(store: Store, job: JobRecord, end: JobEnd) -> Status:
    manifest, lineage = records.require(store, keys.manifest(job.id), Manifest), RetryChain(store, job)
    whole, own, finished = ResultSummary(), Counters(), 0
    makers: Counter[WorkerIdentity] = Counter()
    for summary, report in in_parallel(partial(_shard_sums, store, lineage, manifest), lineage.begun_shards, 8):
        whole.merge(summary)
        own += report.summary.totals
        finished += report.finished and report.chunks > 0
        makers.update(
            {WorkerIdentity(share.worker, share.device, share.model_version): share.rows for share in report.workers}
        )
    if absent := manifest.rows + manifest.kept.rows - whole.totals.rows:
        if not lineage.absence:
            raise records.missing(keys.chunks(job.id))
        cause = FailureCause(lineage.absence.code, None, absent, None, lineage.absence.message)
        whole.merge(ResultSummary(Counters(failed=absent), [cause]))
    shards = Shards(sum(map(bool, manifest.shard_rows)), finished)
    statistics = fleet_statistics(store, job, manifest, whole, own, end.ended_at)
    return ended_status(job, manifest, statistics, end, shards=shards, workers=rows_by_worker(makers))


def _shard_sums(store: Store, lineage: RetryChain, manifest: Manifest, shard: int) -> tuple[ResultSummary, ShardReport]:
    """Those of the shard's merged rows, and the last job's own report. Results are read only where no report serves."""
    reports = [
        read_report(store, job.id, shard, manifest.shard_rows[shard], chunks=counts[shard])
        for job, counts in zip(lineage.jobs, lineage.chunk_counts, strict=True)
    ]
    begun = [report.summary for report in reports if report.chunks]
    if len(begun) == 1 and (begun[0].causes or not begun[0].totals.failed):
        return begun[0], reports[-1]
    summary = ResultSummary()
    for row, result, _ in lineage.finished(shard):
        summary.count(row, result)
    return summary, reports[-1]
