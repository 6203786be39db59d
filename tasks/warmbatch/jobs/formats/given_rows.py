"""Writes the rows that a program hands over to a temporary file, which is then read like any other input."""

import datetime
import json
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any, Protocol, runtime_checkable

from warmbatch.storage.files.local import LocalFile
from warmbatch_worker.errors import Refused, first_line

_REMEDY = "give a path, dicts by column name, or a data frame"
_DATASET_ROWS = 1000


@runtime_checkable
class Frame(Protocol):
    """A table with Arrow's stream interface, as those of pandas, Polars, DuckDB and pyarrow have."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Rows = Iterable[Mapping[str, Any]] | Frame


def is_dataset(rows: object) -> bool:
    """Return whether it is a `Dataset` of Hugging Face's library. Whoever has one has imported that."""
    return "datasets" in sys.modules and isinstance(rows, sys.modules["datasets"].Dataset)


class RowsFile(LocalFile):
    """The rows as a file. A data frame becomes Parquet, which keeps its types, and dicts become JSON lines."""

    def __init__(self, rows: Rows) -> None:
        if isinstance(rows, Mapping):
            raise Refused("The input is one dict; give a list with a dict for each row.")
        if not isinstance(rows, Frame | Iterable):
            raise Refused(f"The input is of the type {type(rows).__name__}; {_REMEDY}.")
        if type(rows).__name__ == "Series":  # Those of pandas and Polars have a frame's interface.
            raise Refused("The input is one column; give a data frame, which its `to_frame()` makes.")
        self._rows = rows
        self.is_table = is_dataset(rows) or isinstance(rows, Frame)

    def __str__(self) -> str:
        return "`rows`"

    def open(self) -> IO[bytes]:
        with ExitStack() as closing:
            file = closing.enter_context(tempfile.TemporaryFile())
            if is_dataset(self._rows):
                _write_frame(_batches_of(self._rows), file)
            elif isinstance(self._rows, Frame):
                _write_frame(self._rows, file)
            else:
                _write_dicts(self._rows, file)
            file.flush()
            closing.pop_all()
        return file


def _batches_of(dataset: Any) -> Frame:
    """Return a dataset's rows as they are stored, in which an image is not decoded."""
    import pyarrow as pa

    if dataset.format["type"] == "custom":
        raise Refused("The Dataset has a transform, which is applied only as it is read; apply it with `map` instead.")
    as_arrow = dataset.with_format("arrow")
    batches = (batch for table in as_arrow.iter(_DATASET_ROWS) for batch in table.to_batches())
    frame: Frame = pa.RecordBatchReader.from_batches(as_arrow[:0].schema, batches)
    return frame


def _write_frame(frame: Frame, file: IO[bytes]) -> None:
    import pyarrow as pa  # Arrow is slow to import.

    from warmbatch.formats.table.writers import write_parquet

    try:
        batches = pa.RecordBatchReader.from_stream(frame)
        tables = (pa.Table.from_batches([batch]) for batch in batches)
        write_parquet(chain([pa.Table.from_batches([], batches.schema)], tables), file)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise Refused(
            f"The {type(frame).__name__} cannot be read as a table ({first_line(error)}); give one whose columns "
            "each have their own name and one type."
        ) from error


def _write_dicts(rows: Iterable[Any], file: IO[bytes]) -> None:
    for number, row in enumerate(rows, 1):
        if isinstance(row, str):
            remedy = """give a dict for each row, such as {"text": ...}, and `prompt="{{ text }}"`"""
            raise Refused(f"Row {number} is of the type str; {remedy}.")
        if not isinstance(row, Mapping):
            raise Refused(f"Row {number} is of the type {type(row).__name__}; {_REMEDY}.")
        try:
            file.write(json.dumps(dict(row), default=_time_as_text).encode() + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise Refused(f"Row {number} cannot be written as JSON ({error}); give a data frame instead.") from error


def _time_as_text(value: object) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"it has a {type(value).__name__}")
