"""Finds the run that a command or a due time means, or stores a new one."""

import msgspec

from warmbatch.notes import collecting_notes
from warmbatch.recipes.definition.loading import CheckedRecipe
from warmbatch.recipes.runs.baseline import is_overtaken
from warmbatch.recipes.state.images import RunImages
from warmbatch.recipes.state.lookup import find_run
from warmbatch.recipes.state.records import FORMAT, Run, StoredRunOptions
from warmbatch.recipes.state.tables import copy_table
from warmbatch.storage import checksums, keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of


class _RecipeRunEntry(Record, frozen=True):
    run_id: str


def fingerprint(checked: CheckedRecipe, *more: object) -> str:
    """Return a digest of all that decides a dataset but the earlier runs. The date counts only if it is used."""
    context = checked.pipeline.context
    values = msgspec.json.encode(checked.file.values) + b"\n"
    with collecting_notes(quietly=True):
        if images := checked.allowed_images().digest_of_files(checked.image_addresses()):
            more = (*more, images)
    return digest_of([values, checked.pipeline.tables, context if checked.is_dated else context.seed, more])


def find_or_create_run(store: Store, key: str, checked: CheckedRecipe, options: StoredRunOptions, now: float) -> Run:
    """Return the latest run under this key. Create one if there is none, or if it was deleted or overtaken."""
    log = _run_log(store, key)
    tail = log.tail()
    if tail.last and not records.exists(store, keys.tombstone(tail.last.run_id)):
        run = find_run(store, tail.last.run_id)
        if run is None:  # The entry's writer was cut short, or is storing the run at this moment.
            return _store_run(store, tail.last.run_id, checked, options, now)
        if not is_overtaken(store, run):
            return _add_to_listing(store, run)
    entry = log.create_if_absent(tail.next_number, _RecipeRunEntry(records.new_id(now)))
    return _store_run(store, entry.run_id, checked, options, now)


def run_under(store: Store, key: str) -> Run | None:
    """Return the latest run under this key, if it has been stored."""
    last = _run_log(store, key).tail().last
    run = find_run(store, last.run_id) if last else None
    return _add_to_listing(store, run) if run else None


def _run_log(store: Store, key: str) -> NumberedLog[_RecipeRunEntry]:
    return NumberedLog(store, keys.recipe_run_log(key), _RecipeRunEntry)


def _store_run(store: Store, run_id: str, checked: CheckedRecipe, options: StoredRunOptions, now: float) -> Run:
    pipeline = checked.pipeline
    run = Run(
        format=FORMAT,
        id=run_id,
        name=pipeline.recipe.name,
        created_at=now,
        text=checked.file.text,
        values=checked.file.values,
        context=pipeline.context,
        source=keys.source_identity(checked.source_address),
        tables=pipeline.tables,
        steps=["source", *pipeline.steps],
        options=options,
        notes=checked.notes,
    )
    _discard_older_copies(store, run)
    with collecting_notes(quietly=True):  # The tables have been read once, which made their notes.
        for path, table in run.tables.items():
            copy_table(store, run.keys, checked.open_tables[path], table.digest)
        RunImages(store, run.keys).copy(checked.allowed_images(), checked.image_addresses())
    return _add_to_listing(store, records.create_if_absent(store, run.keys.run, run))


def _discard_older_copies(store: Store, run: Run) -> None:
    """Remove what a release without checksums had begun to copy. Today's batches may divide the rows differently."""
    for table in run.tables.values():
        first = fetch(store, run.keys.table(table.digest, 0))
        if first is not None and not checksums.has_trailer(first) and not records.exists(store, run.keys.run):
            store.delete_all(run.keys.work)


def _add_to_listing(store: Store, run: Run) -> Run:
    """List the run under its recipe's name. It is done on every look-up, in case its creator was killed before it."""
    store.create(keys.runs_of(run.name) + run.id, [])
    return run
