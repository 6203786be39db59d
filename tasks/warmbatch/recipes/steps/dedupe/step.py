"""`dedupe` rejects the rows that are like others.

Only the round's own signatures are held in memory. Those to compare them with are streamed past them.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from pydantic import Field

from warmbatch.formats.table.columns import find_column
from warmbatch.jobs.options import Text
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.state.lookup import round_results
from warmbatch.recipes.state.records import StoredTable
from warmbatch.recipes.state.tables import readable_rows
from warmbatch.recipes.steps.base import BatchProcessor, BuildContext, RecipeStep, StepOptions, StepOutput, StepRun
from warmbatch.recipes.steps.column_schema import ColumnField
from warmbatch.recipes.steps.dedupe import similarity
from warmbatch.recipes.steps.dedupe.similarity import Signatures, SimilarityIndex
from warmbatch.recipes.steps.fields import ONE_OR_LIST, TableColumn, TableFile, short_for
from warmbatch.recipes.steps.model.embed import EmbedStep
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import ConfigError, Place, at
from warmbatch_worker.errors import Refused
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of

_PART_ROWS = 20_000
_LIKE_OWN_ROW = "It is like an earlier row of this run."


class Dedupe(StepOptions):
    column: Text
    method: Literal["exact", "minhash", "embedding"] = "exact"
    threshold: Annotated[float, Field(ge=0.5, le=1)] | None = None
    earlier_runs: bool = False
    against: Annotated[list[Annotated[TableColumn, short_for("table")]], ONE_OR_LIST] = Field([])

    def tables(self) -> Iterable[tuple[Place, TableFile]]:
        return [(("against", number), table) for number, table in enumerate(self.against)]

    @property
    def reads_earlier_runs(self) -> bool:
        return self.earlier_runs


class _Method(NamedTuple):
    signatures: Callable[[Iterable[Any]], Signatures]
    make_index: Callable[[Signatures, float], SimilarityIndex]
    default_threshold: float


_METHODS = {
    "exact": _Method(similarity.exact_signatures, similarity.LshIndex, 1.0),
    "minhash": _Method(similarity.minhash_signatures, similarity.LshIndex, 0.8),
    "embedding": _Method(similarity.vector_signatures, similarity.CosineIndex, 0.9),
}


class _ComparedRows(NamedTuple):
    """A set of rows that the round's rows must not be like."""

    reason: str
    folder: str  # Its signatures are stored there once they have been computed.
    compute: Callable[[], Iterable[Signatures]]


class _SignatureParts(Record, frozen=True):
    count: int


class DedupeStep(RecipeStep):
    def __init__(self, options: Dedupe, context: BuildContext) -> None:
        if options.method == "exact" and options.threshold is not None:
            raise ConfigError("`threshold` is for the methods minhash and embedding; add `method`.", "threshold")
        self._options = options
        self._method = _METHODS[options.method]
        with at("column"):
            self._embed = _find_embed_step(options.column, context) if options.method == "embedding" else None
            self._field = (
                _embedded_field(self._embed) if self._embed else context.columns.field(options.column, "`dedupe`")
            )
        context.columns.compared.add(self._field.column)
        self._digest = self._embed.digest if self._embed else digest_of([options.method, self._field.path])
        for number, against in enumerate(options.against):
            if against.table in context.tables:
                with at("against", number):
                    self._column_in(context.tables[against.table], against)

    @contextmanager
    def processor(self, step_run: StepRun) -> Iterator[BatchProcessor]:
        # The rows to compare with come first, since they may have to wait for a job.
        comparisons = [(each.reason, _stored_signatures(step_run.store, each)) for each in self._comparisons(step_run)]
        signatures = np.concatenate(list(self._of_rows(step_run.input_rows())))
        index = self._method.make_index(signatures, self._options.threshold or self._method.default_threshold)
        reasons = np.full(len(signatures), "", object)
        reasons[index.repeats()] = _LIKE_OWN_ROW
        for reason, parts in comparisons:
            for part in parts:
                reasons[index.like(part)] = reason

        def process_batch(first_index: int, rows: list[RecipeRow]) -> StepOutput:
            for row, reason in zip(rows, reasons[first_index:], strict=False):
                yield Rejection(row, reason) if reason else row

        yield process_batch

    def _comparisons(self, step_run: StepRun) -> Iterator[_ComparedRows]:
        run = step_run.run
        yield from self._rounds_of(step_run, run.id, _LIKE_OWN_ROW, rounds=step_run.round)
        if self._options.earlier_runs:
            for run_id in step_run.baseline.earlier_runs:
                yield from self._rounds_of(step_run, run_id, "It is like a row of an earlier run.", rounds=None)
        for against in self._options.against:
            table = run.tables[against.table]
            digest = digest_of([self._digest, table.digest, against.column])
            compute = partial(self._of_table, step_run, digest, table, self._column_in(table, against))
            yield _ComparedRows(f"It is like a row of {against.table}.", run.keys.table_signatures(digest), compute)

    def _rounds_of(self, step_run: StepRun, run_id: str, reason: str, *, rounds: int | None) -> Iterator[_ComparedRows]:
        """Yield the accepted rows of each of a run's first rounds, or of all of them."""
        for number, result in enumerate(islice(round_results(step_run.store, run_id), rounds)):
            folder = keys.RunKeys(run_id).round(number).signatures(self._digest)
            yield _ComparedRows(reason, folder, partial(self._of_round, step_run, run_id, number, result.batches))

    def _of_round(self, step_run: StepRun, run_id: str, number: int, batch_count: int) -> Iterator[Signatures]:
        round_keys = keys.RunKeys(run_id).round(number)

        def accepted() -> Iterator[RecipeRow]:
            for batch in range(batch_count):
                yield from batches.require(step_run.store, round_keys.accepted(batch), list[RecipeRow])

        def values() -> Iterator[Any]:
            return (self._field.value_in(row.cells) for row in accepted())

        if self._embed and (first := next(accepted(), None)) and self._digest not in first.vectors:
            return self._of_values(step_run, f"{run_id}-{number}", values)  # That run's recipe did not embed them.
        return self._of_rows(row for row in accepted() if self._field.column in row.cells)

    def _of_table(self, step_run: StepRun, digest: str, table: StoredTable, column: str) -> Iterator[Signatures]:
        def values() -> Iterator[Any]:
            return (row[column] for row in readable_rows(step_run.store, step_run.run.keys, table))

        return self._of_values(step_run, digest[:12], values)

    def _of_values(self, step_run: StepRun, name: str, values: Callable[[], Iterable[Any]]) -> Iterator[Signatures]:
        def texts() -> Iterator[str]:
            return filter(str.strip, (_text_of(value) for value in values() if value is not None))

        if self._embed:
            return self._in_parts(self._embed.embed_texts(step_run, f"{step_run.step}-against-{name}", texts))
        return self._in_parts(texts())

    def _of_rows(self, rows: Iterable[RecipeRow]) -> Iterator[Signatures]:
        if self._embed:
            return self._in_parts(row.vectors[self._digest] for row in rows)
        return self._in_parts(_text_of(self._field.value_in(row.cells)) for row in rows)

    def _in_parts(self, texts_or_vectors: Iterator[Any]) -> Iterator[Signatures]:
        for first in texts_or_vectors:
            yield self._method.signatures(chain([first], islice(texts_or_vectors, _PART_ROWS - 1)))

    def _column_in(self, table: StoredTable, against: TableColumn) -> str:
        return find_column(against.column or self._field.path[-1], list(table.column_types), "`against`")


def _embedded_field(step: EmbedStep) -> ColumnField:
    if step.field is None:
        raise Refused(f"{step.into!r} is the embedding of a template, and `dedupe` compares a column; embed that.")
    return step.field


def _find_embed_step(name: str, context: BuildContext) -> EmbedStep:
    """Return the step that makes the embedding with this name, or else the last one that embeds this column."""
    columns = context.columns
    steps = [step for step in context.earlier_steps if isinstance(step, EmbedStep)]
    column = columns.column(name if name in columns.types else name.split(".")[0], "`dedupe`")
    for step in steps:
        if step.into == column:
            return step
    path = columns.field(name, "`dedupe`").path
    for step in reversed(steps):
        if step.field and step.field.path == path:
            return step
    raise Refused(f"No earlier step embeds {name!r}; add `- embed: {{column: {name}, model: …}}` before this one.")


def _text_of(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _stored_signatures(store: Store, compared: _ComparedRows) -> Iterator[Signatures]:
    """Compute and store the signatures now, unless they are stored. Return an iterator that reads them by parts."""
    index_key = keys.signature_index(compared.folder)
    parts = records.read(store, index_key, _SignatureParts)
    if parts is None:
        count = 0
        for signatures in compared.compute():
            buffer = io.BytesIO()
            np.save(buffer, signatures)
            records.write_bytes(store, keys.signature_part(compared.folder, count), buffer.getvalue())
            count += 1
        parts = records.create_if_absent(store, index_key, _SignatureParts(count))
    return (_read_part(store, keys.signature_part(compared.folder, number)) for number in range(parts.count))


def _read_part(store: Store, key: str) -> Signatures:
    try:
        return np.asarray(np.load(io.BytesIO(records.require_bytes(store, key))))
    except (EOFError, ValueError):
        raise records.missing(key) from None
