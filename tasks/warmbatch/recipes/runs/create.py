"""Finds the run that a command or a due time means, or stores a new one."""

from warmbatch.notes import collecting_notes
from warmbatch.recipes.definition.loading import CheckedRecipe
from warmbatch.recipes.state.records import FORMAT, Baseline, Run, RunEnd, StoredRunOptions, find_run, published_ids
from warmbatch.recipes.state.tables import store_table
from warmbatch.storage import checksums, keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of


class _Entry(Record, frozen=True):
    run_id: str


def fingerprint(loaded: CheckedRecipe, *more: object) -> str:
    """Of all that decides a dataset, but the earlier runs. The date counts only if the recipe uses it."""
    occasion = loaded.occasion if loaded.is_dated else loaded.occasion.seed
    given = records.encode(loaded.script.given)  # type: ignore[arg-type]
    return digest_of([given, loaded.tables, occasion, more])


def find_or_create_run(store: Store, key: str, loaded: CheckedRecipe, terms: StoredRunOptions, now: float) -> Run:
    log = NumberedLog(store, keys.recipe_history(key), _Entry)
    tail = log.tail()
    last = tail.last.run_id if tail.last else None
    is_deleted = bool(last and records.exists(store, keys.tombstone(last)))
    found = find_run(store, last) if last and not is_deleted else None
    if found and not _is_overtaken(store, found):
        return _listed(store, found)
    if tail.last and not found and not is_deleted:
        # The entry has no run yet: its writer was cut short, or is storing the run at this moment.
        entry = tail.last
    else:
        entry = log.create_if_absent(tail.next_number, _Entry(records.new_id(now)))
    script, place = loaded.script, keys.RunKeys(entry.run_id)
    _discard_older_copies(store, place, loaded)
    with collecting_notes(quietly=True):  # The tables have been read once, which made their notes.
        for path, table in loaded.tables.items():
            store_table(store, place, loaded.contents[path], table.digest)
    run = Run(
        format=FORMAT,
        id=entry.run_id,
        name=script.recipe.name,
        created_at=now,
        text=script.text,
        given=script.given,
        occasion=loaded.occasion,
        source=keys.source_identity(loaded.source),
        tables=loaded.tables,
        steps=["source", *loaded.pipeline.steps],
        terms=terms,
        notes=loaded.notes,
    )
    return _listed(store, records.create_if_absent(store, place.run, run))


def _discard_older_copies(store: Store, place: keys.RunKeys, loaded: CheckedRecipe) -> None:
    """Remove what a release without checksums had begun to copy. Today's pieces may divide the rows differently."""
    for table in loaded.tables.values():
        first = fetch(store, place.table(table.digest, 0))
        if first is not None and not checksums.has_trailer(first) and not records.exists(store, place.run):
            store.delete_all(place.work)


def run_under(store: Store, key: str) -> Run | None:
    last = NumberedLog(store, keys.recipe_history(key), _Entry).tail().last
    run = find_run(store, last.run_id) if last else None
    return run and _listed(store, run)


def current_baseline(store: Store, run: Run) -> Baseline:
    earlier = [each for each in published_ids(store, run.name) if each != run.id] if _has_history(run) else []
    before = (find_run(store, each) for each in earlier if run.terms.continues)
    last = next((each for each in before if each and each.terms.continues and each.source == run.source), None)
    end = last and records.read(store, last.keys.end, RunEnd)
    return Baseline(earlier if run.recipe.looks_back else [], end.next_row if end and run.recipe.rows else 0)


def check_not_overtaken(store: Store, run: Run) -> None:
    if _is_overtaken(store, run):
        raise WarmbatchError(
            f"Another run of {run.name} was published while run {run.id} was unfinished, so it could repeat rows; the "
            "same command starts it afresh."
        )


def _has_history(run: Run) -> bool:
    return run.terms.continues or run.recipe.looks_back


def _is_overtaken(store: Store, run: Run) -> bool:
    """Whether it is unfinished and later runs have been published, whose rows it could repeat."""
    basis = records.read(store, run.keys.basis, Baseline)
    if basis is None or records.exists(store, run.keys.published):
        return False
    now = current_baseline(store, run)
    return now.first_row != basis.first_row or not set(now.earlier) <= set(basis.earlier)


def _listed(store: Store, run: Run) -> Run:
    store.create(keys.runs_of(run.name) + run.id, [])
    return run
