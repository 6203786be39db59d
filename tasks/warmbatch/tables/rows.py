"""A table's pieces as a job's rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from warmbatch.formats.adapters import Adapters
from warmbatch.formats.row import Row, Shortening
from warmbatch.tables.asker import Asker
from warmbatch.tables.cells import Columns, plain_values
from warmbatch.tables.pieces import Piece
from warmbatch.tables.question import MODEL_COLUMN, Question
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.result import Failure


def table_rows(
    pieces: Iterable[Piece], columns: Columns, question: Question, matched: dict[str, str], seed: int, model: str = ""
) -> Iterator[Row]:
    """A row's `line` is its number among the rows. `model` is the name by which a row chooses no adapter."""
    asker, adapters, index = Asker(question), Adapters(question.adapters, [model]), 0
    cut = question.truncate if question.embed is None else None  # An embedding is cut by tokens.
    cut_names = [name for name, column in matched.items() if cut and column == matched[cut]]
    for piece in pieces:
        values = {column: cell_values(piece, column, columns) for column in set(matched.values())}
        for at in range(len(piece.cells)):
            cells, custom_id = {name: values[column][at] for name, column in matched.items()}, None
            try:
                if at in piece.problems:
                    raise BadRequest(piece.problems[at], code="invalid_row")
                custom_id = _id_of(question.id_column, cells)
                request = asker.request(
                    cells, xxhash.xxh3_64_intdigest((custom_id or str(index)).encode(), seed=seed % 2**64)
                )
                request = adapters.chosen_by(cells[MODEL_COLUMN], request) if question.adapters else request
                yield Row(
                    index, index + 1, custom_id, request, shortening=Shortening(cells, cut_names) if cut else None
                )
            except BadRequest as error:
                yield Row(index, index + 1, custom_id, failure=Failure.of(error))
            index += 1


def cell_values(piece: Piece, column: str, columns: Columns) -> list[Any]:
    values = plain_values(piece.cells, column, columns)
    if columns.kind == "CSV":  # A line break in a cell is the same, whatever system saved it.
        return [cell and cell.replace("\r\n", "\n").replace("\r", "\n") for cell in values]
    return values


def _id_of(column: str | None, cells: dict[str, Any]) -> str | None:
    if column is None:
        return None
    if cells[column] in (None, ""):
        raise BadRequest(f"`{column}`, the --id-column, is empty; fill it in.", column, "missing_required_parameter")
    return str(cells[column])
