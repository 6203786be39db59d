"""Sums over results, with the failures grouped by cause."""

from dataclasses import dataclass, field

from warmbatch.formats.row import Row
from warmbatch.jobs.counters import Counters
from warmbatch_worker.result import Failure, RequestResult

_MOST_CAUSES = 100  # Rows choose their field names, so the kinds of failure have no natural bound.


@dataclass(frozen=True)
class FailureCause:
    """Rows that failed in the same way, and the first of them."""

    code: str
    param: str | None
    rows: int
    line: int | None  # None for the rows that never ran.
    message: str


@dataclass
class ResultSummary:
    totals: Counters = field(default_factory=Counters)
    causes: list[FailureCause] = field(default_factory=list)

    def count(self, row: Row, result: RequestResult) -> None:
        self.totals.count(result)
        if isinstance(result, Failure):
            self._note(FailureCause(result.code, result.param, 1, row.line, result.message))

    def merge(self, other: "ResultSummary") -> None:
        self.totals += other.totals
        for cause in other.causes:
            self._note(cause)

    def _note(self, new: FailureCause) -> None:
        for at, old in enumerate(self.causes):
            if (old.code, old.param) == (new.code, new.param):
                first = min(old, new, key=lambda cause: cause.line or 0)
                self.causes[at] = FailureCause(old.code, old.param, old.rows + new.rows, first.line, first.message)
                return
        if len(self.causes) < _MOST_CAUSES or new.line is None:
            self.causes.append(new)
