"""Merges a job's results into one file, in input order."""

import gzip
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import PurePath

from warmbatch.files.base import File
from warmbatch.formats.batch_output import Origin, result_line
from warmbatch.jobs.outcomes import Outcome, outcomes_by_shard
from warmbatch.jobs.records import Job
from warmbatch.jobs.sorter import disk_sorter
from warmbatch.jobs.totals import Totals
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.result import Failure

_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", ".zip", ".zst", ".bz2", ".xz")
_MOST_CAUSES = 100  # Rows choose their field names, so the kinds of failure have no natural bound.


@dataclass
class Cause:
    """Rows that failed in the same way, and the first of them."""

    code: str
    param: str | None
    rows: int
    line: int
    message: str


@dataclass
class Summary:
    totals: Totals = field(default_factory=Totals)
    _causes: dict[tuple[str, str | None], Cause] = field(default_factory=dict)

    @property
    def causes(self) -> list[Cause]:
        """Commonest first."""
        return sorted(self._causes.values(), key=lambda cause: (-cause.rows, cause.line))

    def count(self, outcome: Outcome) -> None:
        row, result, _ = outcome
        self.totals.count(result)
        if not isinstance(result, Failure):
            return
        kind = result.code, result.param
        if cause := self._causes.get(kind):
            cause.rows += 1
            cause.line, cause.message = min((cause.line, cause.message), (row.line, result.message))
        elif len(self._causes) < _MOST_CAUSES:
            self._causes[kind] = Cause(*kind, 1, row.line, result.message)


def check_output(output: File) -> None:
    if (suffix := _suffix(output)) in _OTHER_FORMATS:
        raise Refused(f"A Batch file's results are JSON lines, not {suffix}; end the output in .jsonl or .jsonl.gz.")
    output.check_writable("--output")


def _suffix(output: File) -> str:
    return PurePath(str(output)).suffix.lower()


def export(store: Store, job: Job, output: File) -> Summary:
    summary = Summary()
    with disk_sorter() as by_index:
        for outcomes in outcomes_by_shard(store, job):
            for outcome in outcomes:
                origin = Origin(outcome.job.id, outcome.job.model, int(outcome.job.created_at))
                by_index.add(b"", outcome.row.index, result_line(outcome.row, outcome.result, origin))
                summary.count(outcome)
        with output.replace_whole("--output") as file:
            zipped = _suffix(output) == ".gz"
            with gzip.GzipFile("", "wb", 6, file, mtime=0) if zipped else nullcontext(file) as lines:
                lines.writelines(line for _, _, line in by_index)
    return summary
