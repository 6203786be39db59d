"""Writes a table as an Excel workbook, in which text stays text: no cell becomes a formula, a link or a number."""

import datetime
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa

from warmbatch.errors import import_extra
from warmbatch.formats.table.reader import Table
from warmbatch.formats.table.values.cells import json_values
from warmbatch_worker.errors import Refused

MAX_ROWS = 2**20 - 1  # Below the header.
MAX_CELL_CHARACTERS = 32_767

_LARGEST_INTEGER = 10**15 - 1  # Excel keeps 15 digits.
_REMEDY = "end the output in .parquet, .jsonl or .csv"

Rows = tuple[pa.Schema, Iterable[Sequence[Any]]]  # The types of the first columns, and each row as JSON's values.


def check_row_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise Refused(f"An Excel sheet holds {MAX_ROWS:,} rows, and the output has more; {_REMEDY}.")


def check_cells(table: Table) -> None:
    """Refuse an input with a cell that no workbook could give back."""
    for batch in table:
        for name in table.columns.names:
            for value in json_values(batch.cells, name, table.columns):
                _plain(value, name)


def write_workbook(names: list[str], batches: Iterable[Rows], file: IO[bytes]) -> None:
    xlsxwriter = import_extra("xlsxwriter", "excel", "Writing an Excel workbook")
    with tempfile.TemporaryDirectory(prefix="warmbatch-") as folder:
        path = Path(folder, "output.xlsx")  # An archive is written with seeks, which an upload does not allow.
        with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True}) as workbook:
            sheet = _Sheet(workbook, names)
            for schema, rows in batches:
                sheet.append(schema, rows)
        with path.open("rb") as written:
            shutil.copyfileobj(written, file)


class _Sheet:
    def __init__(self, workbook: Any, names: list[str]) -> None:
        self._names = names
        self._sheet = workbook.add_worksheet()
        self._text = workbook.add_format({"num_format": "@"})  # Then it stays text when someone edits the cell.
        self._date = workbook.add_format({"num_format": "yyyy-mm-dd"})
        self._timestamp = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._sheet.set_column(0, len(names) - 1, 20)
        self._sheet.freeze_panes(1, 0)
        self._row = 0
        self.append(pa.schema([]), [names])

    def append(self, schema: pa.Schema, rows: Iterable[Sequence[Any]]) -> None:
        time_formats = {column: style for column, field in enumerate(schema) if (style := self._style_of(field.type))}
        for row in rows:
            check_row_count(self._row)
            for column, value in enumerate(row):
                if column in time_formats and (moment := _moment(value)):
                    self._sheet.write_datetime(self._row, column, moment, time_formats[column])
                elif value is not None:
                    self._write(column, _plain(value, self._names[column]))
            self._row += 1

    def _style_of(self, arrow_type: pa.DataType) -> Any:
        """Return the format of a column of times that Excel can hold, which knows no zones."""
        if pa.types.is_date(arrow_type):
            return self._date
        return self._timestamp if pa.types.is_timestamp(arrow_type) and not arrow_type.tz else None

    def _write(self, column: int, value: bool | float | str) -> None:
        if isinstance(value, bool):
            self._sheet.write_boolean(self._row, column, value)
        elif not isinstance(value, str):
            self._sheet.write_number(self._row, column, value)
        elif value.startswith("<r>") and value.endswith("</r>"):  # The library would take it for its own markup.
            self._sheet.write_rich_string(self._row, column, "<", "r", value[2:], self._text)
        else:
            self._sheet.write_string(self._row, column, value, self._text)


def _plain(value: Any, column: str) -> Any:
    """Return the value as text unless a cell can hold it as it is."""
    if isinstance(value, list | dict) or (isinstance(value, int) and abs(value) > _LARGEST_INTEGER):
        value = msgspec.json.encode(value).decode()
    # Excel counts in UTF-16.
    if isinstance(value, str) and len(value.encode("utf-16-le")) > 2 * MAX_CELL_CHARACTERS:
        raise Refused(
            f"A cell of the column {column[:60]!r} has more than the {MAX_CELL_CHARACTERS:,} characters that Excel "
            f"holds; {_REMEDY}."
        )
    return value


def _moment(text: str | None) -> datetime.datetime | None:
    """Return the time that the ISO text gives, if Excel holds it exactly: to the millisecond, from March 1900."""
    with suppress(ValueError):
        if text and len(text.partition(".")[2]) <= 3:
            moment = datetime.datetime.fromisoformat(text)
            return moment if moment >= datetime.datetime(1900, 3, 1) else None
    return None
