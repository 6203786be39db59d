"""Runs a job on a local worker with the user watching: progress, Ctrl-C and `--max-failed`."""

from warmbatch.cli.exits import leave, leave_at_once, on_signal
from warmbatch.cli.output.progress import Progress, showing
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.survey import end_if_complete, first_failure, should_stop
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.local.executor import run_shards
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.worker import Worker


def generate(
    store: Store, job: JobRecord, manifest: Manifest, found: JobProgress, worker: Worker, max_failed: float | None
) -> Counters:
    """Run the unfinished shards and end the job, unless the worker's tokens run out. Returns what this call stored."""
    progress = Progress(manifest.rows, found.totals)
    all_rows = records.require(store, keys.manifest(job.root_id), Manifest).rows
    signals: list[int] = []

    def interrupt(signal_number: int) -> None:
        if signals:
            leave_at_once(signal_number)
        signals.append(signal_number)
        worker.stop()

    def on_stored(totals: Counters) -> None:
        progress.add(totals)
        if should_stop(progress.whole.failed, all_rows, manifest.rows - progress.whole.rows, max_failed):
            worker.stop()

    with on_signal(interrupt), showing(progress.view):
        run_shards(store, job, manifest, list(found.unfinished_shards()), worker, on_stored)
    if end_if_complete(store, job, manifest):
        return progress.own
    if signals:
        leave(signals[0])
    if worker.tokens_left <= 0:
        return progress.own
    if max_failed is None or progress.whole.failed / all_rows <= max_failed:
        raise WarmbatchError(
            f"The shards of job {job.id} lack rows that its manifest counts; start afresh in another --store."
        )
    row, failure = first_failure(store, job, manifest)
    raise WarmbatchError(
        f"Stopped early: {progress.whole.failed:,} of {all_rows:,} rows failed, more than --max-failed allows ("
        f"{format_of_job(job).row_terms.unit} {row.line}: {failure.message.rstrip('.')}); fix the input, or "
        "run again without the flag to finish the rest."
    )
