"""A table's own columns in the store, and their reunion with the answers."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any, NamedTuple

import pyarrow as pa

from warmbatch.formats.table import record_batches
from warmbatch.formats.table.answers import AnswerColumns
from warmbatch.formats.table.reader import Table
from warmbatch.formats.table.record_batches import RecordBatch, is_full
from warmbatch.formats.table.values.cells import Columns
from warmbatch.formats.table.writers import Answered, Writer
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import Manifest
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.storage import checksums, keys, records
from warmbatch.storage.sorter import Sorter, disk_sorter
from warmbatch.storage.store.base import Store


class AnsweredTable(NamedTuple):
    writer: Writer
    pieces: Iterator[Answered]  # At least one, which may have no rows.
    summaries: list[ResultSummary]  # By job.


def storing(store: Store, job_id: str, table: Table) -> Iterator[RecordBatch]:
    """Passes the pieces on."""
    records.write(store, keys.table_columns(job_id), table.columns)
    for number, piece in enumerate(table):
        records.write_bytes(store, keys.table_piece(job_id, number), record_batches.encode(piece.cells))
        yield piece


@contextmanager
def answered_table(
    store: Store, lineages: list[RetryChain], formula_guard: bool = True, names_models: bool = False
) -> Iterator[AnsweredTable]:
    """Several jobs must have asked the same of the same table. Their rows follow each other."""
    root, summaries = lineages[0].jobs[0], [ResultSummary() for _ in lineages]
    assert root.question
    columns = records.require(store, keys.table_columns(root.id), Columns)
    rows = records.require(store, keys.manifest(root.id), Manifest).rows
    pins = [lineage.pin for lineage in lineages if lineage.pin]
    dimensions, has_reasoning = pins[0].dimensions if pins else None, any(pin.has_reasoning for pin in pins)
    answers = AnswerColumns(root.question, columns.names, dimensions, has_reasoning, names_models)
    with disk_sorter() as by_index:
        for number, (lineage, summary) in enumerate(zip(lineages, summaries, strict=True)):
            for row, result, job in chain.from_iterable(lineage.by_shard()):
                cells = answers.cells(row.line, result)
                if names_models:
                    cells[-2:] = (
                        job.model,
                        lineage.pin and lineage.pin.weights(row.request.adapter if row.request else ""),
                    )
                by_index.add(b"", number * rows + row.index, pickle.dumps(cells))
                summary.count(row, result)
        numbers = (number for _ in lineages for number in range(columns.pieces))
        tables = (_read_piece(store, keys.table_piece(root.id, number)) for number in numbers)
        joined = _joined(_counted(tables, rows * len(lineages), root.id), by_index, len(answers.all))
        yield AnsweredTable(Writer(columns, answers, formula_guard), joined, summaries)


def _read_piece(store: Store, key: str) -> pa.Table:
    try:
        return record_batches.decode(records.require_bytes(store, key))
    except (OSError, pa.ArrowException):
        raise checksums.damaged(key) from None


def _counted(tables: Iterator[pa.Table], rows: int, job_id: str) -> Iterator[pa.Table]:
    """Pass the pieces on, and refuse too few rows at their end: a piece that was cut short may read as empty."""
    for table in tables:
        rows -= len(table)
        yield table
    if rows > 0:
        raise checksums.damaged(keys.table(job_id))


def _joined(tables: Iterator[pa.Table], by_index: Sorter, width: int) -> Iterator[Answered]:
    """Only the rows that have a result. Long answers make for shorter pieces."""
    answers, start, written = iter(by_index), 0, 0
    waiting = next(answers, None)
    for table in tables:
        while waiting and waiting[1] < start + len(table):
            places: list[int] = []
            rows: list[list[Any]] = []
            size = 0
            while waiting and waiting[1] < start + len(table) and not is_full(len(rows), size):
                places.append(waiting[1] - start)
                rows.append(pickle.loads(waiting[2]))
                size, waiting = size + len(waiting[2]), next(answers, None)
            yield Answered(_rows_at(table, places), list(zip(*rows, strict=True)), written)
            written += len(rows)
        start += len(table)
    if not written:
        yield Answered(table.slice(0, 0), [()] * width, 0)


def _rows_at(table: pa.Table, places: list[int]) -> pa.Table:
    """By slices, since `take` lacks some types."""
    runs = [[place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
    return pa.concat_tables([table.slice(run[0], len(run)) for run in runs])
