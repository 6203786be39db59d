"""Stores a table's own columns with its job, and joins them with the answers for the output."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from warmbatch.formats.table import record_batches
from warmbatch.formats.table.answers import AnswerColumns
from warmbatch.formats.table.reader import Table
from warmbatch.formats.table.readers.rebatching import RowBytes
from warmbatch.formats.table.record_batches import RecordBatch, is_full
from warmbatch.formats.table.values.cells import Columns
from warmbatch.formats.table.writers import OutputBatch, TableWriter
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.storage import checksums, keys, records
from warmbatch.storage.sorter import Sorter, disk_sorter
from warmbatch.storage.store.base import Store


class OutputTable(NamedTuple):
    writer: TableWriter
    batches: Iterator[OutputBatch]  # There is at least one, which may have no rows.
    summaries: list[ResultSummary]  # There is one for each job.


class _OutputRow(NamedTuple):
    index_in_input: int
    cells: list[Any]  # Those of the answer's columns.
    size: int  # In bytes.


def store_table(store: Store, job_id: str, table: Table) -> Iterator[RecordBatch]:
    """Yield the table's record batches, each once it has been stored."""
    records.write(store, keys.table_columns(job_id), table.columns)
    for number, batch in enumerate(table):
        records.write_bytes(store, keys.table_batch(job_id, number), record_batches.encode(batch.cells))
        yield batch


def own_column_names(store: Store, job: JobRecord) -> list[str]:
    """Return the names of the columns that come before the answers in the job's output."""
    return records.require(store, keys.table_columns(job.root_id), Columns).names


@contextmanager
def output_table(
    store: Store, chains: list[RetryChain], *, formula_guard: bool = True, names_models: bool = False
) -> Iterator[OutputTable]:
    """Yield the rows that have a result, with their answers.

    Several jobs must have the same table and the same prompt spec. Their rows follow each other.
    """
    root = chains[0].jobs[0]
    assert root.prompt_spec
    columns = records.require(store, keys.table_columns(root.id), Columns)
    row_count = records.require(store, keys.manifest(root.id), Manifest).rows
    pins = [chain.pin for chain in chains if chain.pin]
    answers = AnswerColumns(
        root.prompt_spec,
        columns.names,
        dimensions=pins[0].dimensions if pins else None,
        labels=pins[0].labels if pins else (),
        has_reasoning=any(pin.has_reasoning for pin in pins),
        names_models=names_models,
    )
    summaries = [ResultSummary() for _ in chains]
    with disk_sorter() as by_index:
        for number, (chain, summary) in enumerate(zip(chains, summaries, strict=True)):
            for row, result, job in chain.rows():
                weights = chain.pin.weights(row.adapter) if names_models and chain.pin else None
                rows = answers.rows(row.line, result, job.model, weights)
                by_index.add(b"", number * row_count + row.index, pickle.dumps(rows))
                summary.count(row, result)
        stored = (cells for _ in chains for cells in _read_table(store, root.id, columns, row_count))
        yield OutputTable(
            writer=TableWriter(columns, answers, formula_guard),
            batches=_join(stored, by_index, len(answers.all)),
            summaries=summaries,
        )


def _read_table(store: Store, job_id: str, columns: Columns, row_count: int) -> Iterator[pa.Table]:
    """Yield the cells of each stored record batch, and raise at the end if rows are missing."""
    rows_read = 0
    for number in range(columns.batch_count):
        key = keys.table_batch(job_id, number)
        try:
            cells = record_batches.decode(records.require_bytes(store, key))
        except (OSError, pa.ArrowException):
            raise checksums.corrupt_record(key) from None
        rows_read += len(cells)
        yield cells
    if rows_read < row_count:  # A record batch that was cut short may read as empty.
        raise checksums.corrupt_record(keys.table(job_id))


def _join(stored: Iterator[pa.Table], by_index: Sorter, answer_columns: int) -> Iterator[OutputBatch]:
    """Yield the rows that have a result, beside their answers. Long answers make for smaller batches."""
    answers = _output_rows(by_index)
    pending = next(answers, None)
    start = rows_written = 0
    for cells in stored:
        end = start + len(cells)
        own_bytes = RowBytes(cells.schema)
        while pending and pending.index_in_input < end:
            positions: list[int] = []
            rows: list[list[Any]] = []
            size = 0
            while pending and pending.index_in_input < end and not is_full(len(rows), size):
                position = pending.index_in_input - start
                if positions and position == positions[-1]:  # Each chunk repeats the cells of its document.
                    size += own_bytes.measure(cells.slice(position, 1).to_batches()[0]).row_bytes
                positions.append(position)
                rows.append(pending.cells)
                size += pending.size
                pending = next(answers, None)
            yield OutputBatch(_rows_at(cells, positions), list(zip(*rows, strict=True)), first_row=rows_written)
            rows_written += len(rows)
        start = end
    if not rows_written:
        yield OutputBatch(cells.slice(0, 0), [()] * answer_columns, first_row=0)


def _output_rows(by_index: Sorter) -> Iterator[_OutputRow]:
    for _, index, encoded in by_index:
        rows = pickle.loads(encoded)
        for cells in rows:
            yield _OutputRow(index, cells, size=len(encoded) // len(rows))


def _rows_at(table: pa.Table, positions: list[int]) -> pa.Table:
    """Return the rows at these sorted positions. They are taken as slices, since `take` lacks some types."""
    consecutive = groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    runs = [[position for _, position in run] for _, run in consecutive]
    return pa.concat_tables([table.slice(run[0], len(run)) for run in runs])
