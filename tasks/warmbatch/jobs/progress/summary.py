"""Sums over results, with the failures grouped by cause."""

from dataclasses import dataclass, replace

from msgspec import Struct, field

from warmbatch.formats.row import Row
from warmbatch.jobs.counters import Counters
from warmbatch_worker.result import Failure, RequestResult

_MAX_CAUSES = 100  # Rows choose their field names, so the kinds of failure have no natural bound.


@dataclass(frozen=True)
class FailureCause:
    """Rows that failed in the same way, and the first of them."""

    code: str
    param: str | None
    rows: int
    line: int | None  # It is None for rows that never ran.
    message: str


class ResultSummary(Struct):
    """The counters of some results, and the causes of the failures among them."""

    counters: Counters = field(default_factory=Counters, name="totals")
    causes: list[FailureCause] = field(default_factory=list)
    worker_seconds: float = 0.0

    def count(self, row: Row, result: RequestResult) -> None:
        self.counters.count(result)
        if isinstance(result, Failure):
            self._add_cause(
                FailureCause(code=result.code, param=result.param, rows=1, line=row.line, message=result.message)
            )

    def merge(self, other: "ResultSummary") -> None:
        self.counters += other.counters
        self.worker_seconds += other.worker_seconds
        for cause in other.causes:
            self._add_cause(cause)

    def _add_cause(self, new: FailureCause) -> None:
        for index, old in enumerate(self.causes):
            if (old.code, old.param) == (new.code, new.param):
                first = min(old, new, key=lambda cause: cause.line or 0)
                self.causes[index] = replace(first, rows=old.rows + new.rows)
                return
        if len(self.causes) < _MAX_CAUSES or new.line is None:
            self.causes.append(new)
