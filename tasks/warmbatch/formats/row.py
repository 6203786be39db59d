"""A checked row of the input, as jobs store it."""

from typing import Any, NamedTuple

from msgspec import field

from warmbatch_worker.record import Record
from warmbatch_worker.request import Request
from warmbatch_worker.result import Failure


class RowTerms(NamedTuple):
    """The words with which messages point at a row of one format."""

    unit: str  # What `Row.line` counts: "line" or "row".
    preposition: str
    id_name: str

    def at(self, number: int) -> str:
        """Return a row's place as in "on line 7"."""
        return f"{self.preposition} {self.unit} {number}"


class Truncation(Record, frozen=True):
    """What a worker needs to render a row again, with less of one cell."""

    cells: dict[str, Any]
    names: list[str]  # The templates use these names for that cell.


class Row(Record, frozen=True):
    index: int  # Its position among the job's rows, from 0.
    line: int  # Its line in a Batch file or its row in a table, from 1.
    custom_id: str | None
    request: Request | None = None
    failure: Failure | None = None  # It says why the row is not run. Only one whose image was unreachable has both.
    truncation: Truncation | None = field(default=None, name="shortening")
    # The fields of the request that its response repeats. Only /v1/responses has them.
    echoed_fields: dict[str, Any] | None = field(default=None, name="settings")
    # In a shard, it stands for the text of a long constraint that many rows have, which is stored apart.
    constraint_digest: str = ""

    @property
    def adapter(self) -> str:
        """Return the name of the adapter that the row chooses, or "" for none."""
        return self.request.adapter if self.request else ""
