"""Gives a job's results back as the kind of object that its input was.

The answers are added to the caller's own object, so its index and its types never pass through a file.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from warmbatch.jobs.formats.given_rows import Frame, RowsFile, is_dataset
from warmbatch.jobs.records import JobRecord
from warmbatch.local.jobs import LocalResult
from warmbatch.notebook.options import RunOptions

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class GivenInput:
    source: str | RowsFile
    rows: Any  # The caller's object, or None for a path.

    def with_results(self, result: LocalResult, options: RunOptions, scratch: Path) -> Any:
        """`scratch` is the job's output, unless the options name another."""
        if options.output:
            if self.rows is None:  # The input may be far larger than memory.
                return options.output
            result.export(str(scratch))
        if not options.is_table:
            return [msgspec.json.decode(line) for line in scratch.read_bytes().splitlines()]
        import pyarrow.parquet as pq

        if self.rows is None or not _can_take_columns(self.rows):
            return pq.read_table(scratch, memory_map=False)
        from warmbatch.jobs.formats.stored_table import own_column_names

        (job,) = result.jobs
        own = own_column_names(job.store, job.record)
        answers = pq.read_table(scratch, columns=pq.read_schema(scratch).names[len(own) :]).replace_schema_metadata()
        return _with_columns(self.rows, _positions(answers, job.record, options.offset), answers)


def as_given(input: Any) -> GivenInput:
    if isinstance(input, str | os.PathLike):
        return GivenInput(os.fspath(input), None)
    rows = list(input) if isinstance(input, Iterator) and not isinstance(input, Frame) else input
    return GivenInput(RowsFile(rows), rows)


def _can_take_columns(rows: Any) -> bool:
    """Return whether the object can be read again. A stream of Arrow batches or a query's result cannot."""
    from narwhals.dependencies import is_into_dataframe

    return isinstance(rows, list | tuple) or is_dataset(rows) or is_into_dataframe(rows)


def _positions(answers: "pa.Table", job: JobRecord, offset: int) -> list[int]:
    """Return the input's row for each row of the answers. A row may have several samples or chunks."""
    from warmbatch.formats.table.answers import AnswerColumns

    assert job.prompt_spec
    if job.prompt_spec.chunking is None:
        return [offset + row // (job.prompt_spec.samples or 1) for row in range(len(answers))]
    names = [column.usual_name for column in AnswerColumns(job.prompt_spec, []).all]
    positions = []
    position = offset - 1
    for chunk in answers.column(names.index("chunk")).to_pylist():
        if not chunk:  # It is a text's first, or the text has failed.
            position += 1
        positions.append(position)
    return positions


def _with_columns(rows: Any, positions: list[int], answers: "pa.Table") -> Any:
    if isinstance(rows, list | tuple):
        dicts: list[Mapping[str, Any]] = [rows[position] for position in positions]
        return [{**row, **added} for row, added in zip(dicts, answers.to_pylist(), strict=True)]
    if is_dataset(rows):
        import datasets

        joined = datasets.concatenate_datasets([rows.select(positions), datasets.Dataset(answers)], axis=1)
        return joined.with_format(rows.format["type"], **rows.format["format_kwargs"])
    import narwhals as nw

    frame = nw.from_native(rows, eager_only=True)
    if not frame.implementation.is_pandas():
        added = nw.from_arrow(answers, backend=frame.implementation)
        return frame[positions].with_columns(*added.iter_columns()).to_native()
    added = nw.from_native(_as_pandas(answers), eager_only=True)
    joined = frame[positions].with_columns(*added.iter_columns()).to_native()
    joined.attrs = dict(rows.attrs)
    return joined


def _as_pandas(answers: "pa.Table") -> Any:
    """Return the answers in types that can hold a gap, so that a failed row changes none."""
    import pandas as pd
    import pyarrow as pa

    return answers.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get)
