"""Writes an ended run as a folder: its rows by split, the rejected ones beside them, and the card."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import chain, groupby, islice

import pyarrow as pa
from msgspec.structs import replace

from warmbatch.formats.table.answers import vector_array
from warmbatch.formats.table.columns import free_name
from warmbatch.formats.table.values.json_types import JsonType, arrow_type, common_type, conform
from warmbatch.formats.table.writers import write_json_lines, write_parquet
from warmbatch.jobs.results.outputs import PART_ROWS
from warmbatch.recipes.definition.pipeline import recipe_of
from warmbatch.recipes.definition.spec import Recipe
from warmbatch.recipes.runs.card import dataset_card
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import Cells, RecipeRow, RejectedRow
from warmbatch.recipes.state.lookup import round_results
from warmbatch.recipes.state.records import ColumnTypes, DatasetFormat, PublishedDataset, Run, RunEnd
from warmbatch.recipes.state.seeds import seed_of
from warmbatch.recipes.state.status import read_run_status
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import folder_at, is_on_hub
from warmbatch.storage.files.base import File, Folder
from warmbatch.storage.files.ownership import LegacyLayout
from warmbatch.storage.store.base import Store
from warmbatch_worker.options import option_name

log = logging.getLogger(__name__)

_STATUS_FILE = "_run.json"
_LAYOUT = LegacyLayout(_STATUS_FILE, rf"(data|rejected)/\w+-\d{{5,}}\.parquet|README\.md|{_STATUS_FILE}")
_SAMPLE_ROWS = 3
_WRITERS = {"parquet": write_parquet, "jsonl": write_json_lines}
_REJECTION_COLUMNS = {"step": "string", "reason": "string", "attempt": "integer"}


def dataset_folder(address: str, recipe: Recipe) -> Folder:
    return folder_at(address, _LAYOUT, is_public=recipe.output.public)


def publish(store: Store, run: Run, address: str | None) -> str:
    """Write the dataset, into the store if there is no address, and make the run count as an earlier one."""
    folder = dataset_folder(address or f"{str(store).rstrip('/')}/{keys.dataset(run.name, run.id)}", recipe_of(run))
    write_dataset(store, run, folder)
    records.create_if_absent(store, run.keys.published, PublishedDataset(folder.identity))
    store.delete_all(run.keys.work)
    return folder.identity


def write_dataset(store: Store, run: Run, folder: Folder, file_type: DatasetFormat | None = None) -> None:
    """`file_type` replaces the recipe's own."""
    rows = _DatasetRows(store, run)
    file_type = file_type or rows.recipe.output.format
    end = rows.end
    status = replace(
        read_run_status(store, run), state=end.state, error=end.shortfall, job=None, dataset=None, ended_at=end.ended_at
    )
    with folder.replace_whole(option_name("output")) as part:
        _write(part(_STATUS_FILE), records.encode_indented(status))
        split_rows = {}
        for split in rows.recipe.output.splits:
            split_rows[split] = _write_parts(part, f"data/{split}", rows.split_tables(split), file_type)
            if status.accepted and not split_rows[split]:
                log.warning(f"No row fell into the split {split}, since each source row goes to one split whole.")
        if not status.accepted:  # An empty file at least shows the columns.
            with part(f"data/{next(iter(split_rows))}-00000.{file_type}").replace_whole(option_name("output")) as file:
                _WRITERS[file_type](iter([rows.table_of([])]), file)
        rejected_rows = 0
        if not (
            rows.recipe.output.public and is_on_hub(folder.identity)
        ):  # A filter may have kept them from the public.
            rejected_rows = _write_parts(part, "rejected/part", rows.rejected_tables(), file_type)
        card = dataset_card(
            run, status, split_rows=split_rows, rejected_rows=rejected_rows, samples=rows.samples(), file_type=file_type
        )
        _write(part("README.md"), card.encode())


class _DatasetRows:
    """Reads an ended run's accepted and rejected rows as Arrow tables, one for each stored batch."""

    def __init__(self, store: Store, run: Run) -> None:
        self._store = store
        self._run = run
        self.end = records.require(store, run.keys.end, RunEnd)
        self.recipe = recipe_of(run)
        self._rounds = list(round_results(store, run.id))
        self._dimensions = {digest: size for result in self._rounds for digest, size in result.dimensions.items()}

    def table_of(self, rows: list[RecipeRow]) -> pa.Table:
        columns = {}
        for name, column_type in self.end.column_types.items():
            if column_type is None:
                digest = self.end.vector_digests[name]
                columns[name] = vector_array([row.vectors[digest] for row in rows], self._dimensions.get(digest, 1))
            else:
                columns[name] = _typed_array([row.cells.get(name) for row in rows], column_type)
        return pa.table(columns)

    def split_tables(self, split: str) -> Iterator[pa.Table]:
        for rows in self._accepted_batches():
            yield self.table_of([row for row in rows if self._split_of(row) == split])

    def rejected_tables(self) -> Iterator[pa.Table]:
        types = self._rejected_column_types()
        for round_keys, number in self._batch_places():
            rows = batches.require(self._store, round_keys.rejected(number), list[RejectedRow])
            columns = {}
            for name, column_type in _REJECTION_COLUMNS.items():
                columns[free_name(name, list(types))] = _typed_array([getattr(row, name) for row in rows], column_type)
            for name, column_type in types.items():
                columns[name] = _typed_array([row.cells.get(name) for row in rows], column_type)
            yield pa.table(columns)

    def samples(self) -> list[Cells]:
        """Return the first rows, without their embeddings."""
        names = [name for name in self.end.column_types if name not in self.end.vector_digests]
        first = islice(chain.from_iterable(self._accepted_batches()), _SAMPLE_ROWS)
        return [{name: row.cells.get(name) for name in names} for row in first]

    def _batch_places(self) -> Iterator[tuple[keys.RoundKeys, int]]:
        for round_number, result in enumerate(self._rounds):
            for number in range(result.batches):
                yield self._run.keys.round(round_number), number

    def _accepted_batches(self) -> Iterator[list[RecipeRow]]:
        for round_keys, number in self._batch_places():
            yield batches.require(self._store, round_keys.accepted(number), list[RecipeRow])

    def _split_of(self, row: RecipeRow) -> str:
        output = self.recipe.output
        digest = seed_of(row.cells.get(output.split_by)) if output.split_by else row.origin
        return output.split_at(digest / 2**64)

    def _rejected_column_types(self) -> ColumnTypes:
        """Return the columns of the rejected rows. A source column that the dataset leaves out is left out here too."""
        withheld = set()
        if self.recipe.source and self.recipe.output.columns:
            withheld = self._run.tables[self.recipe.source.table].column_types.keys() - self.end.column_types.keys()
        by_round = [result.rejected_column_types for result in self._rounds]
        names = dict.fromkeys(name for types in by_round for name in types if name not in withheld)
        return {name: reduce(common_type, (types.get(name, UNKNOWN) for types in by_round)) for name in names}


def _typed_array(values: list[object], column_type: JsonType) -> pa.Array:
    return pa.array([conform(value, column_type) for value in values], arrow_type(column_type))


def _write_parts(part: Callable[[str], File], stem: str, tables: Iterable[pa.Table], file_type: str) -> int:
    """Return the number of rows. Without any there is no file, since `datasets` cannot open an empty split."""
    rows = 0

    def with_part_numbers() -> Iterator[tuple[int, pa.Table]]:
        nonlocal rows
        for table in filter(len, tables):
            part_number = rows // PART_ROWS
            rows += len(table)
            yield part_number, table

    for number, group in groupby(with_part_numbers(), lambda pair: pair[0]):
        with part(f"{stem}-{number:05}.{file_type}").replace_whole(option_name("output")) as file:
            _WRITERS[file_type]((table for _, table in group), file)
    return rows


def _write(file: File, content: bytes) -> None:
    with file.replace_whole(option_name("output")) as stream:
        stream.write(content)
