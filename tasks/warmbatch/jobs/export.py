"""Merges a job's results into lines, in input order."""

import gzip
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import PurePath

from warmbatch.files.base import File
from warmbatch.formats.batch_output import Origin, result_line
from warmbatch.jobs.outcomes import Lineage
from warmbatch.jobs.records import Job
from warmbatch.jobs.sorter import Sorter, disk_sorter
from warmbatch.jobs.summary import Summary
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused

_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", ".zip", ".zst", ".bz2", ".xz")


def check_output(output: File) -> None:
    if (suffix := _suffix(output)) in _OTHER_FORMATS:
        raise Refused(f"A Batch file's results are JSON lines, not {suffix}; end the output in .jsonl or .jsonl.gz.")
    output.check_writable("--output")


def export(store: Store, job: Job, output: File) -> Summary:
    with disk_sorter() as by_index:
        summary = _gather(store, job, by_index)
        with output.replace_whole("--output") as file:
            zipped = _suffix(output) == ".gz"
            with gzip.GzipFile("", "wb", 6, file, mtime=0) if zipped else nullcontext(file) as lines:
                lines.writelines(line for _, _, line in by_index)
    return summary


def result_lines(store: Store, job: Job) -> Iterator[bytes]:
    with disk_sorter() as by_index:
        _gather(store, job, by_index)
        yield from (line for _, _, line in by_index)


def _gather(store: Store, job: Job, by_index: Sorter) -> Summary:
    summary = Summary()
    for outcomes in Lineage(store, job).by_shard():
        for row, result, maker in outcomes:
            by_index.add(b"", row.index, result_line(row, result, Origin(maker.id, maker.model, int(maker.created_at))))
            summary.count(row, result)
    return summary


def _suffix(output: File) -> str:
    return PurePath(str(output)).suffix.lower()
