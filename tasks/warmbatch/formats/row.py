"""A checked row of the input, as jobs store it."""

from typing import Any

from warmbatch_worker.record import Record
from warmbatch_worker.request import Request
from warmbatch_worker.result import Failure


class Truncation(Record, frozen=True):
    """What a worker needs to render a row again, with less of one cell."""

    cells: dict[str, Any]
    names: list[str]  # That the templates have for that cell.


class Row(Record, frozen=True):
    index: int  # Its place among the rows, from 0.
    line: int  # Its place in the file, from 1.
    custom_id: str | None
    request: Request | None = None
    failure: Failure | None = None  # Why there is no request.
    shortening: Truncation | None = None
    settings: dict[str, Any] | None = None  # Then it is for /v1/responses, whose answer repeats them.
