"""Reads one sheet of an Excel workbook. Each column gets the type that holds all its cells, or else becomes text."""

import datetime
import pickle
import re
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

from warmbatch.errors import import_extra
from warmbatch.formats.table.columns import plain_name
from warmbatch.formats.table.readers.csv_file import column_names
from warmbatch.formats.table.readers.csv_layout import SAMPLE_ROWS, find_header
from warmbatch.formats.table.readers.csv_records import CsvRecord
from warmbatch.formats.table.record_batches import CELL_BYTES, RecordBatch, check_width, is_full
from warmbatch.formats.text_files import LineFile
from warmbatch.notes import note
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name

MAGIC = b"PK\x03\x04"
MAX_SHARED_BYTES = 2**28  # A sheet is streamed, but the texts and styles that all sheets share are held in memory.

_MAX_SHEET_ROWS = 2**20
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005F)_")  # Excel writes a control character so, and openpyxl leaves it.
_CODE_FORMAT = re.compile(r"0((\\?[- ])?0)+")  # Postal codes and the like keep their zeros so.
_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([datetime.date]): pa.date32(),
    frozenset([datetime.datetime]): pa.timestamp("ms"),
    frozenset([datetime.date, datetime.datetime]): pa.timestamp("ms"),
    frozenset([datetime.time]): pa.time32("ms"),
    frozenset([datetime.timedelta]): pa.duration("ms"),
}


class _SheetRow(NamedTuple):
    number: int
    cells: dict[int, Any]  # Those that are not empty, by their column from 0.
    errors: dict[int, str]  # For each cell that has no value to show to a model, why that is.

    def texts(self, width: int) -> list[str]:
        return [_as_text(self.cells.get(column, "")) for column in range(width)]


class _Header(NamedTuple):
    sheet: str
    row: _SheetRow
    title_rows: int
    found: int  # How many of the wanted columns it has.


class _Workbook:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        openpyxl = import_extra("openpyxl", "excel", "Reading an Excel workbook")
        self._name = name
        with self._errors_refused():
            _check_size(stream, name)
            self._has_placeholders = _asks_for_calculation(stream)
            # One view has each formula's last value, and only the other shows that a cell is a formula.
            self._values, self._formulas = (
                openpyxl.load_workbook(stream, read_only=True, data_only=data_only, keep_links=False)
                for data_only in (True, False)
            )
        self.sheets: list[str] = [sheet.title for sheet in self._values.worksheets]
        self.visible_sheets = [title for title in self.sheets if self._values[title].sheet_state == "visible"]

    def rows(self, sheet: str) -> Iterator[_SheetRow]:
        """Yield the rows that are not blank."""
        views = (self._values[sheet], self._formulas[sheet])
        for view in views:
            view.reset_dimensions()  # Some programs state the sheet's size wrongly.
        pairs = islice(zip(*(view.iter_rows() for view in views), strict=True), _MAX_SHEET_ROWS)
        number = 0
        while True:
            with self._errors_refused():
                if (pair := next(pairs, None)) is None:
                    return
                number += 1
                row = self._row(number, *pair)
            if any(_as_text(cell).strip() for cell in row.cells.values()):
                yield row

    def _row(self, number: int, values: tuple[Any, ...], formulas: tuple[Any, ...]) -> _SheetRow:
        row = _SheetRow(number, {}, {})
        for column, (cell, formula) in enumerate(zip(values, formulas, strict=True)):
            is_placeholder = cell.data_type == "n" and (
                cell.value is None or (self._has_placeholders and not cell.value)
            )
            if formula.data_type == "f" and is_placeholder:
                row.cells[column] = str(getattr(formula.value, "text", formula.value))
                row.errors[column] = (
                    f"Cell {formula.coordinate} is a formula that was never calculated; open the workbook in a "
                    "spreadsheet program, and save it."
                )
            elif cell.value not in (None, ""):
                row.cells[column] = _value_of(cell)
                if cell.data_type == "e":
                    row.errors[column] = f"Cell {cell.coordinate} holds the error {cell.value}; correct it."
        return row

    @contextmanager
    def _errors_refused(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and features that hold no cell.
                yield
        except Refused:
            raise
        except Exception as error:  # The library passes on whatever its parsers raise.
            raise Refused(
                f"Cannot read {self._name} as an Excel workbook ({first_line(error)}); save it as .xlsx, or unpack "
                "it if it is an archive."
            ) from error


def read_excel(file: LineFile, sheet: str | None, wanted: Collection[str], limit: int) -> Iterator[RecordBatch]:
    """Read the first `limit` rows. The header is the row that has the `wanted` columns."""
    with file.raw() as stream, tempfile.TemporaryFile() as spool:
        workbook = _Workbook(stream, file.name)
        if not (header := _choose_header(workbook, sheet, wanted, file.name)):
            return
        if header.title_rows:
            note(f"Taking row {header.row.number} of {file.name} as its header, and skipping what is above.")
        kinds: dict[int, set[type]] = defaultdict(set, {column: set() for column in header.row.cells})
        batch_count = 0
        with closing(workbook.rows(header.sheet)) as rows:  # type: ignore[type-var]
            for batch in _batches(islice(islice(rows, header.title_rows + 1, None), limit), kinds):
                pickle.dump(batch, spool)
                batch_count += 1
        check_width(len(kinds), file.name)
        texts = header.row.texts(max(kinds) + 1)
        names = column_names([texts[column].strip() or f"column_{column + 1}" for column in sorted(kinds)], file.name)
        columns = dict(zip(sorted(kinds), names, strict=True))
        spool.seek(0)
        for _ in range(batch_count):
            yield _record_batch(pickle.load(spool), columns, kinds, wanted)


def _check_size(stream: IO[bytes], name: str) -> None:
    with zipfile.ZipFile(stream) as archive:
        parts = [each for each in archive.infolist() if each.filename.endswith((".xml", ".rels"))]
    if (
        sum(each.file_size for each in parts if not re.search("worksheets/|pivotCache/", each.filename))
        > MAX_SHARED_BYTES
    ):
        raise Refused(f"{name} has more than {MAX_SHARED_BYTES // 2**20} MiB of text; save the sheet as CSV.")


def _asks_for_calculation(stream: IO[bytes]) -> bool:
    """Libraries that cannot calculate ask for that, and some store 0 as each formula's value until then."""
    with zipfile.ZipFile(stream) as archive:
        books = [name for name in archive.namelist() if name.endswith("/workbook.xml")]
        return any(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(name)) for name in books)


def _choose_header(workbook: _Workbook, sheet: str | None, wanted: Collection[str], file: str) -> _Header | None:
    """Return the header of the named sheet, or else of the one visible sheet that has most of the wanted columns."""
    titles = workbook.visible_sheets
    if sheet is not None:
        titles = [title for title in workbook.sheets if title.casefold() == sheet.casefold()]
        if not titles:
            raise Refused(
                f"{file} has no sheet {sheet!r}; give {option_name('sheet')} one of {_listed(workbook.sheets)}."
            )
    headers = [header for title in titles if (header := _header_of(workbook, title, wanted, file))]
    if len(headers) <= 1:
        return next(iter(headers), None)
    most = max(header.found for header in headers)
    best = [header for header in headers if header.found == most]
    if len(best) > 1:
        raise Refused(
            f"{file} has the sheets {_listed([each.sheet for each in best])}; name one with {option_name('sheet')}."
        )
    note(f"Reading the sheet {best[0].sheet!r} of {file}, since no other has those columns.")
    return best[0]


def _header_of(workbook: _Workbook, sheet: str, wanted: Collection[str], file: str) -> _Header | None:
    if not (rows := list(islice(workbook.rows(sheet), SAMPLE_ROWS))):
        return None
    width = max(max(row.cells) for row in rows) + 1
    records = [
        CsvRecord(row.number, [" ".join(text.split()) or (text and "-") for text in row.texts(width)], False)
        for row in rows
    ]
    title_rows, found = find_header(records, wanted, file)
    return _Header(sheet, rows[title_rows], title_rows, found)


def _batches(rows: Iterator[_SheetRow], kinds: dict[int, set[type]]) -> Iterator[list[_SheetRow]]:
    """Yield at least one batch, and add the type of each cell to its column's `kinds`."""
    batch: list[_SheetRow] = []
    size = 0
    for row in rows:
        if is_full(len(batch), size):
            yield batch
            batch = []
            size = 0
        for column, value in row.cells.items():
            kinds[column].add(type(value))
            size += len(value) if isinstance(value, str) else 0
        size += CELL_BYTES * len(kinds)
        batch.append(row)
    yield batch


def _record_batch(
    rows: list[_SheetRow], columns: dict[int, str], kinds: dict[int, set[type]], wanted: Collection[str]
) -> RecordBatch:
    arrays = [_array([row.cells.get(column) for row in rows], kinds[column]) for column in columns]
    read = set(map(plain_name, wanted))
    problems = {}
    for position, row in enumerate(rows):
        for column, error in row.errors.items():
            if plain_name(columns[column]) in read:
                problems[position] = error
    return RecordBatch(pa.table(arrays, list(columns.values())), problems)


def _array(cells: list[Any], kinds: set[type]) -> pa.Array:
    arrow_type = _TYPES.get(frozenset(kinds))
    if arrow_type is None:
        return pa.array([None if cell is None else _as_text(cell) for cell in cells], pa.string())
    if pa.types.is_timestamp(arrow_type):
        midnight = datetime.time()
        cells = [datetime.datetime.combine(cell, midnight) if type(cell) is datetime.date else cell for cell in cells]
    return pa.array(cells, arrow_type)


def _value_of(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if type(value) is int and value >= 0 and _CODE_FORMAT.fullmatch(cell.number_format):
        return _as_code(value, cell.number_format.replace("\\", ""))
    if type(value) is int and abs(value) > 2**53:  # No type of column holds it beside a fraction.
        return str(value)
    return value


def _as_code(number: int, layout: str) -> str:
    """Return the number with its digits in the places of the layout's zeros."""
    places = layout.count("0")
    digits = str(number).zfill(places)
    return digits[:-places] + layout.replace("0", "{}").format(*digits[-places:])


def _as_text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _listed(sheets: list[str]) -> str:
    return ", ".join(map(repr, sheets))[:400]
