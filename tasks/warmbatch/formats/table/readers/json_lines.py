"""Reads JSON objects, in lines or in an array.

Each cell is kept as its JSON text, since a later row may change a column's type.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from warmbatch.formats.table.readers.json_array import array_elements, is_array
from warmbatch.formats.table.record_batches import CELL_BYTES, RecordBatch, check_width, is_full
from warmbatch.formats.table.values.json_types import JsonType, common_type, json_type_of
from warmbatch.formats.text_files import MAX_LINE_CHARACTERS, Line, LineFile
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest, Refused

_RAW = msgspec.json.Decoder(dict[str, msgspec.Raw])


def read_json_lines(file: LineFile, json_types: dict[str, JsonType], limit: int) -> Iterator[RecordBatch]:
    """Read the first `limit` rows, and widen `json_types` to hold them."""
    rows: list[dict[str, bytes]] = []
    problems: dict[int, str] = {}
    characters = 0
    for count, line in enumerate(array_elements(file) if is_array(file) else file.lines()):
        if count == limit:
            break
        if count == 0 and line.text == "{":
            raise Refused(
                f"{file.name} is one JSON object; give an array of objects, or one on each line, as "
                "`jq -c '.rows[]'` writes."
            )
        try:
            fields = _fields(line)
        except BadRequest as error:
            problems[len(rows)] = f"Line {line.number} of {file.name} cannot be read. {error}"
            fields = {}
        if file.name.endswith(".json") and _is_table_by_columns(fields):
            raise Refused(f"{file.name} holds a table by columns; write it with to_json(orient='records').")
        for name, value in fields.items():
            json_types[name] = common_type(json_types.get(name, "null"), json_type_of(value))
        check_width(len(json_types), file.name)
        rows.append(_as_written(line, fields))
        characters += len(line.text or "")
        if is_full(len(rows), characters + CELL_BYTES * len(json_types) * len(rows)):
            yield _record_batch(json_types, rows, problems)
            rows = []
            problems = {}
            characters = 0
    yield _record_batch(json_types, rows, problems)


def _fields(line: Line) -> dict[str, Any]:
    if line.text is None:
        raise BadRequest(f"It is longer than {MAX_LINE_CHARACTERS:,} characters; shorten it.")
    if not isinstance(fields := parse_json(line.text, allow_nan=True), dict):  # Python writes NaN for a gap.
        raise BadRequest("It must be one JSON object, not a list or a value.")
    return fields


def _is_table_by_columns(fields: dict[str, Any]) -> bool:
    """Return whether the object is what pandas' `to_json` writes by default: each column as an object by row."""
    return bool(fields) and all(isinstance(cell, dict) and "0" in cell for cell in fields.values())


def _as_written(line: Line, fields: dict[str, Any]) -> dict[str, bytes]:
    """Return each cell's own text, so that a number keeps all its digits."""
    if not fields or not line.text:
        return {}
    try:
        return {name: bytes(text) for name, text in _RAW.decode(line.text).items()}
    except msgspec.DecodeError:  # It has NaN or Infinity, which Python writes although JSON lacks them.
        cells = json.loads(line.text, parse_float=_raw_number, parse_constant=_raw_number)
        return {name: msgspec.json.encode(value) for name, value in cells.items()}


def _raw_number(text: str) -> msgspec.Raw | None:
    return None if text == "NaN" else msgspec.Raw(text.encode())


def _record_batch(
    json_types: dict[str, JsonType], rows: list[dict[str, bytes]], problems: dict[int, str]
) -> RecordBatch:
    empty = pa.table([pa.nulls(len(rows))], ["rows"]).select([])  # It keeps its length if no line had a key.
    columns = {name: pa.array([row.get(name) for row in rows], pa.binary()) for name in json_types}
    return RecordBatch(pa.table(columns) if columns else empty, problems)
