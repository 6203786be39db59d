"""Turns a table's record batches into a job's rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from warmbatch.formats.adapters import Adapters
from warmbatch.formats.row import Row, Truncation
from warmbatch.formats.table.prompt_spec import MODEL_COLUMN, PromptSpec
from warmbatch.formats.table.record_batches import RecordBatch
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.formats.table.values.arrow_values import is_bytes
from warmbatch.formats.table.values.cells import Columns, prompt_values
from warmbatch.formats.table.values.python_values import (
    is_empty,
    json_value,
    to_stored,
    why_unreadable,
    with_empty_as_null,
)
from warmbatch.notes import note
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.options import as_flag, spelling
from warmbatch_worker.result import Failure


class RowBuilder:
    """Makes each row's request. A row that cannot have one becomes a row that has failed."""

    def __init__(self, spec: PromptSpec, columns: Columns, model: str, offset: int) -> None:
        """`model` is the name by which a row chooses no adapter. `offset` rows of the table come before its first."""
        self._spec = spec
        self._columns = columns
        self._offset = offset
        self._adapters = Adapters(names=spec.adapters, base=[model])
        # A failed row is stored in its shard, and a shard must be the same whoever writes it.
        with spelling(as_flag):
            self._builder = RequestBuilder(spec)
        self._column_by_name = self._builder.match(columns.names)
        self._truncated_names: list[str] = []
        if spec.truncate is not None and self._builder.truncates_cell:
            truncated = self._column_by_name[spec.truncate]
            self._truncated_names = [name for name, column in self._column_by_name.items() if column == truncated]

    def rows(self, batches: Iterable[RecordBatch], seed: int) -> Iterator[Row]:
        """Yield the rows. A row's `line` is its number in the whole table, whatever the offset."""
        index = 0
        rows_with_empty_cell = 0
        for batch in batches:
            values = {column: self._values(batch, column) for column in set(self._column_by_name.values())}
            for position in range(len(batch.cells)):
                cells = {name: values[column][position] for name, column in self._column_by_name.items()}
                row = self._row(index, cells, batch.problems.get(position), seed)
                if row.request and any(is_empty(cells[name]) for name in self._builder.names_in_prompt):
                    rows_with_empty_cell += 1
                yield row
                index += 1
        if rows_with_empty_cell:
            note(f"In {rows_with_empty_cell:,} of {index:,} rows, a cell that the prompt reads is empty.")

    def _values(self, batch: RecordBatch, column: str) -> list[Any]:
        field = batch.cells.schema.field(column)
        is_in_prompt = any(self._column_by_name[name] == column for name in self._builder.names_in_prompt)
        if is_in_prompt and self._columns.kind != "JSONL" and is_bytes(field.type) and not field.metadata:
            note(f"The column {column!r} holds bytes, which a prompt shows as base64; if it is text, cast it.")
        return prompt_values(batch.cells, column, self._columns)

    def _row(self, index: int, cells: dict[str, Any], problem: str | None, seed: int) -> Row:
        index_in_table = self._offset + index
        custom_id = None
        try:
            if problem:
                raise BadRequest(problem, code="invalid_row")
            _check_readable(cells)
            custom_id = _id_of(self._spec.id_column, cells)
            if self._columns.kind == "CSV":
                cells = with_empty_as_null(cells, self._builder.names_in_prompt)
            row_seed = xxhash.xxh3_64_intdigest((custom_id or str(index_in_table)).encode(), seed=seed % 2**64)
            request = self._builder.request(cells, row_seed)
            if self._spec.adapters:
                request = self._adapters.chosen_by(cells[MODEL_COLUMN], request)
        except BadRequest as error:
            return Row(index=index, line=index_in_table + 1, custom_id=custom_id, failure=Failure.of(error))
        truncation = None
        if self._truncated_names:
            read = {
                name: cells[name]
                for name in cells
                if name in self._builder.names_in_prompt or name not in self._spec.images
            }
            truncation = Truncation(to_stored(read), self._truncated_names)
        return Row(index=index, line=index_in_table + 1, custom_id=custom_id, request=request, truncation=truncation)


def _check_readable(cells: dict[str, Any]) -> None:
    for name, cell in cells.items():
        if reason := why_unreadable(cell):
            raise BadRequest(f"`{name}` {reason}.", name, "invalid_row")


def _id_of(column: str | None, cells: dict[str, Any]) -> str | None:
    if column is None:
        return None
    cell = cells[column]
    if cell in (None, "") or cell != cell:  # Data frames write NaN for a gap.
        raise BadRequest(f"`{column}`, the --id-column, is empty; fill it in.", column, "missing_required_parameter")
    return str(json_value(cell))
