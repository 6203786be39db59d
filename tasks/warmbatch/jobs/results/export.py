"""Merges a job's results into its output, in input order."""

import gzip
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from pathlib import PurePath
from typing import IO, cast

from warmbatch.formats.openai.writer import Origin, result_line
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.storage.addresses import file_at, folder_at, names_folder
from warmbatch.storage.files.base import File, Folder, part_name
from warmbatch.storage.sorter import Sorter, disk_sorter
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.result import Failure

PART_ROWS = 250_000

_TABLE_FORMATS = (".parquet", ".jsonl", ".ndjson", ".csv", ".tsv")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", ".zip", ".zst", ".bz2", ".xz")


def output_at(address: str, is_table: bool) -> File | Folder:
    return folder_at(address) if is_table and names_folder(address) else file_at(address)


def check_output(output: File | Folder, is_table: bool) -> None:
    if is_table and _table_format(output) not in (*_TABLE_FORMATS, *(f"{each}.gz" for each in _TABLE_FORMATS[1:])):
        raise Refused(f"End the output in .parquet, .jsonl, .csv or .tsv, or in / for a folder of parts; not {output}.")
    if not is_table and (suffix := _suffix(output)) in _OTHER_FORMATS:
        raise Refused(f"A Batch file's results are JSON lines, not {suffix}; end the output in .jsonl or .jsonl.gz.")
    output.check_writable("--output")


def export(
    store: Store, job: JobRecord, output: File | Folder, formula_guard: bool = True, absence: Failure | None = None
) -> ResultSummary:
    lineage = RetryChain(store, job, absence)
    if job.question:
        return _export_table(store, [lineage], output, formula_guard, names_models=False)[0]
    with disk_sorter() as by_index:
        summary = _gather(lineage, by_index)
        with _writing(cast(File, output)) as file:
            file.writelines(line for _, _, line in by_index)
    return summary


def export_sweep(
    store: Store, jobs: list[JobRecord], output: File | Folder, formula_guard: bool
) -> list[ResultSummary]:
    """Jobs on one table, one below the other, with columns that name each one's model."""
    return _export_table(store, [RetryChain(store, job) for job in jobs], output, formula_guard, names_models=True)


def result_lines(store: Store, job: JobRecord) -> Iterator[bytes]:
    with disk_sorter() as by_index:
        _gather(RetryChain(store, job), by_index)
        yield from (line for _, _, line in by_index)


def _gather(lineage: RetryChain, by_index: Sorter) -> ResultSummary:
    summary, pin = ResultSummary(), lineage.pin
    for row, result, maker in chain.from_iterable(lineage.by_shard()):
        adapter = row.request.adapter if row.request else ""
        origin = Origin(maker.id, adapter or maker.model, int(maker.created_at), pin.weights(adapter) if pin else "")
        by_index.add(b"", row.index, result_line(row, result, origin))
        summary.count(row, result)
    return summary


def _export_table(
    store: Store, lineages: list[RetryChain], output: File | Folder, formula_guard: bool, names_models: bool
) -> list[ResultSummary]:
    from warmbatch.jobs.results.stored_table import answered_table  # Arrow is slow to import.

    suffix = _table_format(output)
    with answered_table(store, lineages, formula_guard, names_models) as table:
        write = table.writer.for_suffix(suffix.removesuffix(".gz"))
        if not _is_folder(output):
            with _writing(cast(File, output)) as file:
                write(table.pieces, file)
            return table.summaries
        with cast(Folder, output).replace_whole("--output") as part:
            for number, (_, pieces) in enumerate(groupby(table.pieces, lambda piece: piece.before // PART_ROWS)):
                with _writing(part(part_name(number, suffix))) as file:
                    write(pieces, file)
        return table.summaries


def format_of(output: File | Folder) -> str:
    """Of a table's output, without its dot or any gzip."""
    return _table_format(output).removesuffix(".gz")[1:]


def write_exported(output: File | Folder, content: Iterable[bytes]) -> None:
    """What `export` wrote elsewhere, without gzip. A folder gets it as one part."""
    with ExitStack() as stack:
        if _is_folder(output):
            part = stack.enter_context(cast(Folder, output).replace_whole("--output"))
            output = part(part_name(0, _table_format(output)))
        stack.enter_context(_writing(cast(File, output))).writelines(content)


@contextmanager
def _writing(output: File) -> Iterator[IO[bytes]]:
    with output.replace_whole("--output") as file:
        if _suffix(output) != ".gz":
            yield file
            return
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as zipped:
            yield cast(IO[bytes], zipped)


def _table_format(output: File | Folder) -> str:
    """A folder's parts are Parquet, unless its own name ends as another format's."""
    name = PurePath(str(output)).name.lower()
    suffix = PurePath(name.removesuffix(".gz")).suffix
    return ".parquet" if _is_folder(output) and suffix not in _TABLE_FORMATS else suffix + ".gz" * name.endswith(".gz")


def _is_folder(output: File | Folder) -> bool:
    return hasattr(output, "files")


def _suffix(output: File | Folder) -> str:
    return PurePath(str(output)).suffix.lower()
