"""A table's own columns in the store, and their reunion with the answers."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any, NamedTuple

import pyarrow as pa

from warmbatch.jobs import records
from warmbatch.jobs.outcomes import Lineage
from warmbatch.jobs.records import Pin
from warmbatch.jobs.sorter import Sorter, disk_sorter
from warmbatch.jobs.summary import Summary
from warmbatch.store import keys
from warmbatch.store.base import Store, fetch
from warmbatch.tables import pieces
from warmbatch.tables.answers import AnswerColumns
from warmbatch.tables.cells import Columns
from warmbatch.tables.pieces import Piece, is_full
from warmbatch.tables.reader import Table
from warmbatch.tables.writers import Answered, Writer


class AnsweredTable(NamedTuple):
    writer: Writer
    pieces: Iterator[Answered]  # At least one, which may have no rows.
    summary: Summary


def storing(store: Store, job_id: str, table: Table) -> Iterator[Piece]:
    """Passes the pieces on."""
    store.create(keys.table_columns(job_id), [records.encode(table.columns)])
    for number, piece in enumerate(table):
        store.create(keys.table_piece(job_id, number), [pieces.encode(piece.cells)])
        yield piece


@contextmanager
def answered_table(store: Store, lineage: Lineage, formula_guard: bool = True) -> Iterator[AnsweredTable]:
    root, summary = lineage.jobs[0], Summary()
    assert root.question
    columns, pin = (
        records.require(store, keys.table_columns(root.id), Columns),
        records.read(store, keys.pin(root.id), Pin),
    )
    answers = AnswerColumns(
        root.question, columns.names, pin.dimensions if pin else None, bool(pin and pin.has_reasoning)
    )
    with disk_sorter() as by_index:
        for row, result, _ in chain.from_iterable(lineage.by_shard()):
            by_index.add(b"", row.index, pickle.dumps(answers.cells(row.line, result)))
            summary.count(row, result)
        tables = (_read_piece(store, keys.table_piece(root.id, number)) for number in range(columns.pieces))
        yield AnsweredTable(
            Writer(columns, answers, formula_guard), _joined(tables, by_index, len(answers.all)), summary
        )


def _read_piece(store: Store, key: str) -> pa.Table:
    try:
        return pieces.decode(fetch(store, key) or b"")
    except (OSError, pa.ArrowException):
        raise records.missing(key) from None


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
