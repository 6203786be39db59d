"""Gives an ended job's results to its team as the Batch API does: as a file of successes and a file of errors."""

from warmbatch.formats.openai.writer import is_success
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.formats.batch import BATCH
from warmbatch.jobs.records import FORMAT, JobRecord
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch.teams import uploaded_files
from warmbatch.teams.uploaded_files import KEPT_SECONDS, RESULT_KINDS, PartWriter, TeamFile


def file_results(store: Store, job: JobRecord, now: float) -> None:
    """Write the two files once, so that a file that was deleted stays deleted. Two at once write the same bytes."""
    if records.exists(store, keys.result_files_written(job.id)):
        return
    team = job.options.team
    expires_at = now + (job.output_seconds or KEPT_SECONDS)
    file_ids = [f"{job.id}-{kind}" for kind in RESULT_KINDS]
    for file_id in file_ids:
        uploaded_files.expire_at(store, expires_at, team, file_id)
    writers = [PartWriter(store, team, file_id) for file_id in file_ids]
    successes, errors = writers
    for line in BATCH.result_lines(store, job):
        writer = successes if is_success(line) else errors
        if writer.add(line):
            writer.flush()
    for file_id, writer in zip(file_ids, writers, strict=True):
        if writer.bytes:
            name = f"batch_{file_id.replace('-', '_')}.jsonl"
            parts = [writer.finish()]
            file = TeamFile(
                format=FORMAT,
                team=team,
                id=file_id,
                name=name,
                purpose="batch_output",
                created_at=now,
                expires_at=expires_at,
                parts=parts,
            )
            uploaded_files.publish(store, file)
    store.create(keys.result_files_written(job.id), [])
    if purge_if_deleted(store, job.id):
        for file_id in file_ids:
            uploaded_files.remove(store, team, file_id)
