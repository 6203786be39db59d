"""`dedupe`. Only the round's own fingerprints are held in memory; those to compare with are streamed past them."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from warmbatch.formats.table.columns import find_column
from warmbatch.recipes.definition.spec import Dedupe, TableColumn
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.state.records import StoredTable, round_results
from warmbatch.recipes.state.tables import read_rows, text_of
from warmbatch.recipes.steps.base import Process, RecipeStep, StepRun
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.recipes.steps.model_steps import EmbedStep
from warmbatch.recipes.steps.similarity import (
    CosineIndex,
    LshIndex,
    Signatures,
    SimilarityIndex,
    exact_signatures,
    minhash_signatures,
    vector_signatures,
)
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import ConfigError, at
from warmbatch_worker.errors import Refused
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of

_THRESHOLDS = {"exact": 1.0, "minhash": 0.8, "embedding": 0.9}
_PART_ROWS = 20_000


class _Parts(Record, frozen=True):
    count: int


class DedupeStep(RecipeStep):
    def __init__(self, spec: Dedupe, flow: ColumnSchema, tables: dict[str, StoredTable]) -> None:
        if spec.method == "exact" and spec.threshold is not None:
            raise ConfigError("`threshold` is for the methods minhash and embedding; add `method`.", "threshold")
        self._spec, self._threshold = spec, spec.threshold or _THRESHOLDS[spec.method]
        with at("column"):
            self._embed = _embed_step(spec.column, flow) if spec.method == "embedding" else None
            self._field = self._embed.field if self._embed else flow.field(spec.column, "`dedupe`")
        flow.compared.add(self._field.path[0])
        self._digest = self._embed.digest if self._embed else digest_of([spec.method, self._field.path])
        for number, against in enumerate(spec.against):
            with at("against", number):
                if against.table in tables:
                    self._column_in(tables[against.table], against)

    @contextmanager
    def prepared(self, work: StepRun) -> Iterator[Process]:
        # First, since these may have to wait for a job.
        stored = [(reason, _stored(work.store, folder, make)) for reason, folder, make in self._references(work)]
        prints = np.concatenate(list(self._prints(self._subjects(work.items()))))
        search: SimilarityIndex = (CosineIndex if self._embed else LshIndex)(prints, self._threshold)
        reasons = np.full(len(prints), "", object)
        reasons[search.repeats()] = "It is like an earlier row of this run."
        for reason, parts in stored:
            for part in parts:
                reasons[search.like(part)] = reason
        yield lambda before, rows: (
            Rejection(item, reason) if reason else item for item, reason in zip(rows, reasons[before:], strict=False)
        )

    def _references(self, work: StepRun) -> Iterator[tuple[str, str, Callable[[], Iterable[Signatures]]]]:
        """Each with the reason that it gives, the place of its fingerprints, and what makes them."""
        for run_id in [work.run.id, *(work.basis.earlier if self._spec.earlier_runs else ())]:
            reason = "an earlier row of this run" if run_id == work.run.id else "a row of an earlier run"
            rounds = islice(round_results(work.store, run_id), work.round if run_id == work.run.id else None)
            for number, outcome in enumerate(rounds):
                make = partial(self._of_round, work, run_id, number, outcome.pieces)
                yield f"It is like {reason}.", keys.RunKeys(run_id).round(number).prints(self._digest), make
        for against in self._spec.against:
            table = work.run.tables[against.table]
            digest = digest_of([self._digest, table.digest, against.column])
            make = partial(self._of_table, work, digest, table, self._column_in(table, against))
            yield f"It is like a row of {against.table}.", work.run.keys.table_prints(digest), make

    def _of_round(self, work: StepRun, run_id: str, number: int, pieces: int) -> Iterator[Signatures]:
        def accepted() -> Iterator[RecipeRow]:
            for piece in range(pieces):
                yield from batches.get(work.store, keys.RunKeys(run_id).round(number).accepted(piece), list[RecipeRow])

        if not self._embed or all(self._digest in item.vectors for item in islice(accepted(), 1)):
            return self._prints(self._subjects(item for item in accepted() if self._field.path[0] in item.cells))
        # That run's recipe did not embed them yet.
        return self._of_values(work, f"{run_id}-{number}", lambda: (self._field.of(each.cells) for each in accepted()))

    def _of_table(self, work: StepRun, digest: str, table: StoredTable, column: str) -> Iterator[Signatures]:
        def values() -> Iterator[Any]:
            return (row[column] for row in read_rows(work.store, work.run.keys, table) if not isinstance(row, str))

        return self._of_values(work, digest[:12], values)

    def _of_values(self, work: StepRun, name: str, values: Callable[[], Iterable[Any]]) -> Iterator[Signatures]:
        def texts() -> Iterator[str]:
            return filter(str.strip, (text_of(value) for value in values() if value is not None))

        name = f"{work.step}-against-{name}"
        return self._prints(self._embed.vectors(work, name, texts) if self._embed else texts())

    def _subjects(self, rows: Iterable[RecipeRow]) -> Iterator[Any]:
        return (item.vectors[self._digest] if self._embed else text_of(self._field.of(item.cells)) for item in rows)

    def _prints(self, subjects: Iterator[Any]) -> Iterator[Signatures]:
        makers: dict[str, Callable[[Iterable[Any]], Signatures]]
        makers = {"exact": exact_signatures, "minhash": minhash_signatures, "embedding": vector_signatures}
        for first in subjects:
            yield makers[self._spec.method](chain([first], islice(subjects, _PART_ROWS - 1)))

    def _column_in(self, table: StoredTable, against: TableColumn) -> str:
        return find_column(against.column or self._field.path[-1], list(table.shapes), "`against`")


def _embed_step(name: str, flow: ColumnSchema) -> EmbedStep:
    if (column := flow.column(name.split(".")[0] if name not in flow.shapes else name, "`dedupe`")) in flow.vectors:
        return flow.vectors[column]
    path = flow.field(name, "`dedupe`").path
    if step := next((step for step in reversed(flow.vectors.values()) if step.field.path == path), None):
        return step
    raise Refused(f"No earlier step embeds {name!r}; add `- embed: {{column: {name}, model: …}}` before this one.")


def _stored(store: Store, folder: str, make: Callable[[], Iterable[Signatures]]) -> Iterator[Signatures]:
    """Makes them now unless they are stored, and reads them as they are asked for."""
    if (parts := records.read(store, f"{folder}parts.json", _Parts)) is None:
        count = 0
        for count, prints in enumerate(make(), 1):
            np.save(buffer := io.BytesIO(), prints)
            records.write_bytes(store, f"{folder}{count - 1:08}.npy", buffer.getvalue())
        parts = records.create_if_absent(store, f"{folder}parts.json", _Parts(count))
    return (_read(store, f"{folder}{number:08}.npy") for number in range(parts.count))


def _read(store: Store, key: str) -> Signatures:
    try:
        return np.asarray(np.load(io.BytesIO(records.require_bytes(store, key))))
    except (EOFError, ValueError):
        raise records.missing(key) from None
