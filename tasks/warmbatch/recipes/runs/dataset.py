"""Writes an ended run as a folder: its rows by split, the rejected ones beside them, and the card."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import groupby, islice

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from warmbatch.formats.table.answers import vector_array
from warmbatch.formats.table.columns import free_name
from warmbatch.formats.table.values.json_types import Shape, arrow_type, conform, join
from warmbatch.formats.table.writers import write_parquet
from warmbatch.jobs.results.outputs import PART_ROWS
from warmbatch.recipes.runs.card import card
from warmbatch.recipes.runs.source import seed_of
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import RecipeRow, RejectedRow
from warmbatch.recipes.state.records import PublishedDataset, RoundResult, Run, RunEnd, round_results
from warmbatch.recipes.state.status import read_status
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import folder_at
from warmbatch.storage.files.base import File, Folder
from warmbatch.storage.files.ownership import LegacyLayout
from warmbatch.storage.store.base import Store

log = logging.getLogger(__name__)

_FIGURES = "_run.json"
_DATASET = LegacyLayout(_FIGURES, rf"(data|rejected)/\w+-\d{{5,}}\.parquet|README\.md|{_FIGURES}")
_SAMPLE_ROWS = 3


def dataset_folder(address: str) -> Folder:
    return folder_at(address, _DATASET)


def publish(store: Store, run: Run, address: str | None) -> str:
    """The first time makes it count as an earlier run. Without an address, it goes into the store."""
    folder = dataset_folder(address or f"{str(store).rstrip('/')}/{keys.dataset(run.name, run.id)}")
    write_dataset(store, run, folder)
    records.create_if_absent(store, run.keys.published, PublishedDataset(folder.identity))
    store.delete_all(run.keys.work)
    return folder.identity


def write_dataset(store: Store, run: Run, folder: Folder) -> None:
    end, past = records.require(store, run.keys.end, RunEnd), list(round_results(store, run.id))
    output, rounds = run.recipe.output, [(run.keys.round(at), each.pieces) for at, each in enumerate(past)]
    dimensions = {name: size for each in past for name, size in each.dimensions.items()}
    state = "short" if end.shortfall else "completed"
    status = replace(
        read_status(store, run), state=state, error=end.shortfall, job=None, dataset=None, ended_at=end.ended_at
    )

    def accepted() -> Iterator[list[RecipeRow]]:
        return (
            batches.get(store, keys.accepted(at), list[RecipeRow]) for keys, pieces in rounds for at in range(pieces)
        )

    def table(rows: list[RecipeRow]) -> pa.Table:
        def column(name: str, shape: Shape) -> pa.Array:
            if shape is not None:
                return _typed([item.cells.get(name) for item in rows], shape)
            digest = end.vectors[name]
            return vector_array([item.vectors[digest] for item in rows], dimensions.get(digest, 1))

        return pa.table({name: column(name, shape) for name, shape in end.shapes.items()})

    def split_of(item: RecipeRow) -> str:
        return output.split_at((seed_of(item.cells.get(output.split_by)) if output.split_by else item.origin) / 2**64)

    source = run.recipe.source
    withheld = run.tables[source.table].shapes.keys() - end.shapes.keys() if source and output.columns else set()
    with folder.replace_whole("--output") as part:
        _write(part(_FIGURES), msgspec.json.format(msgspec.json.encode(status)) + b"\n")
        splits = {}
        for split in output.splits:
            within = ([item for item in rows if split_of(item) == split] for rows in accepted())
            splits[split] = _write_parts(part, f"data/{split}", map(table, within))
            if status.accepted and not splits[split]:
                log.warning(f"No row fell into the split {split}, since each source row goes to one split whole.")
        if not status.accepted:  # The columns, at least.
            with part(f"data/{next(iter(splits))}-00000.parquet").replace_whole("--output") as file:
                write_parquet(iter([table([])]), file)
        stored = (
            batches.get(store, keys.rejected(at), list[RejectedRow]) for keys, pieces in rounds for at in range(pieces)
        )
        rejected = _write_parts(part, "rejected/part", _rejected_tables(stored, past, withheld))
        first = islice((item for rows in accepted() for item in rows), _SAMPLE_ROWS)
        samples = [{name: item.cells.get(name) for name in end.shapes if name not in end.vectors} for item in first]
        _write(part("README.md"), card(run, status, splits, rejected, samples).encode())


def _rejected_tables(
    pieces: Iterable[list[RejectedRow]], past: list[RoundResult], withheld: set[str]
) -> Iterator[pa.Table]:
    names = list(dict.fromkeys(name for each in past for name in each.rejected_shapes if name not in withheld))
    shapes = {name: reduce(join, (each.rejected_shapes.get(name, "null") for each in past)) for name in names}
    for rows in pieces:
        own = {"step": "string", "reason": "string", "attempt": "integer"}
        why = {free_name(name, names): _typed([getattr(row, name) for row in rows], own[name]) for name in own}
        yield pa.table(why | {name: _typed([row.cells.get(name) for row in rows], shapes[name]) for name in names})


def _typed(values: list[object], shape: Shape) -> pa.Array:
    return pa.array([conform(value, shape) for value in values], arrow_type(shape))


def _write_parts(part: Callable[[str], File], stem: str, tables: Iterable[pa.Table]) -> int:
    """Returns the number of rows. Without any there is no file, since `datasets` cannot open an empty split."""
    rows = 0

    def numbered() -> Iterator[tuple[int, pa.Table]]:
        nonlocal rows
        for table in filter(len, tables):
            rows += len(table)
            yield (rows - len(table)) // PART_ROWS, table

    for number, group in groupby(numbered(), lambda pair: pair[0]):
        with part(f"{stem}-{number:05}.parquet").replace_whole("--output") as file:
            write_parquet((table for _, table in group), file)
    return rows


def _write(file: File, content: bytes) -> None:
    with file.replace_whole("--output") as stream:
        stream.write(content)
