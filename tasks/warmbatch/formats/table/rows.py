"""A table's pieces as a job's rows."""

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
from warmbatch_worker.result import Failure


class RowMaker:
    """Asks a question of each row of a table."""

    def __init__(self, question: PromptSpec, columns: Columns, model: str, offset: int) -> None:
        """`model` is the name by which a row chooses no adapter. `offset` rows of the table come before its first."""
        self._question, self._columns, self._offset = question, columns, offset
        self._asker, self._adapters = RequestBuilder(question), Adapters(question.adapters, [model])
        self._matched = self._asker.match(columns.names)
        self._cut_names: list[str] = []
        if question.truncate is not None and question.embed is None:  # An embedding is cut by tokens.
            cut_column = self._matched[question.truncate]
            self._cut_names = [name for name, column in self._matched.items() if column == cut_column]

    def rows(self, pieces: Iterable[RecordBatch], seed: int) -> Iterator[Row]:
        """A row's `line` is its number in the whole table, whatever the offset."""
        index = with_empty_cell = 0
        for piece in pieces:
            values = {column: self._values(piece, column) for column in set(self._matched.values())}
            for at in range(len(piece.cells)):
                cells = {name: values[column][at] for name, column in self._matched.items()}
                row = self._row(index, cells, piece.problems.get(at), seed)
                if row.request and any(is_empty(cells[name]) for name in self._asker.names_in_prompt):
                    with_empty_cell += 1
                yield row
                index += 1
        if with_empty_cell:
            note(f"In {with_empty_cell:,} of {index:,} rows, a cell that the prompt reads is empty.")

    def _values(self, piece: RecordBatch, column: str) -> list[Any]:
        field = piece.cells.schema.field(column)
        if self._columns.kind != "JSONL" and is_bytes(field.type) and not field.metadata:
            note(f"The column {column!r} holds bytes, which a prompt shows as base64; if it is text, cast it.")
        return prompt_values(piece.cells, column, self._columns)

    def _row(self, index: int, cells: dict[str, Any], problem: str | None, seed: int) -> Row:
        place, custom_id = self._offset + index, None
        try:
            if problem:
                raise BadRequest(problem, code="invalid_row")
            _check_readable(cells)
            custom_id = _id_of(self._question.id_column, cells)
            if self._columns.kind == "CSV":
                cells = with_empty_as_null(cells, self._asker.names_in_prompt)
            own_seed = xxhash.xxh3_64_intdigest((custom_id or str(place)).encode(), seed=seed % 2**64)
            request = self._asker.request(cells, own_seed)
            if self._question.adapters:
                request = self._adapters.chosen_by(cells[MODEL_COLUMN], request)
        except BadRequest as error:
            return Row(index, place + 1, custom_id, failure=Failure.of(error))
        shortening = Truncation(to_stored(cells), self._cut_names) if self._cut_names else None
        return Row(index, place + 1, custom_id, request, shortening=shortening)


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
