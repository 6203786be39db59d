"""Finds runs, and what they have done, in a store."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

from warmbatch.errors import UnknownJob
from warmbatch.recipes.state.names import is_valid_name
from warmbatch.recipes.state.records import FORMAT, PublishedDataset, RoundResult, Run, RunEnd, RunFailure
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store, fetch


def find_run(store: Store, run_id: str) -> Run | None:
    key = keys.RunKeys(run_id).run
    data = fetch(store, key)
    if data is None:
        return None
    records.check_format(data, key, name=f"Run {run_id}", newest=FORMAT)
    return records.decode_checked(Run, data, key)


def find_runs(store: Store, ids: Iterable[str]) -> Iterator[Run]:
    """Yield those of these runs that exist, reading each only when it is needed."""
    for run_id in ids:
        if run := find_run(store, run_id):
            yield run


def run_ids(store: Store, name: str) -> Iterator[str]:
    """Yield the ids of a recipe's runs, newest first."""
    if is_valid_name(name):
        yield from store.names(keys.runs_of(name))


def published_ids(store: Store, name: str) -> Iterator[str]:
    """Yield the ids of a recipe's published runs, newest first."""
    return (run_id for run_id in run_ids(store, name) if records.exists(store, keys.RunKeys(run_id).published))


def queued_run_ids(store: Store, name: str) -> list[str]:
    """Return the ids of a recipe's runs that the fleet has yet to finish, newest first."""
    return list(store.names(keys.active_run(name, "")))


def is_queued(store: Store, run: Run) -> bool:
    return records.exists(store, keys.active_run(run.name, run.id))


def latest_complete(store: Store, name: str) -> Run | None:
    """Return a recipe's newest published run that has all its rows."""
    for run_id in published_ids(store, name):
        end = records.read(store, keys.RunKeys(run_id).end, RunEnd)
        if end and not end.shortfall and (run := find_run(store, run_id)):
            return run
    return None


def latest_dataset(store: Store, name: str) -> str | None:
    """Return the address of a recipe's newest complete dataset that no short run has since overwritten."""
    overwritten = set()
    for run_keys in map(keys.RunKeys, published_ids(store, name)):
        end = records.read(store, run_keys.end, RunEnd)
        published = records.read(store, run_keys.published, PublishedDataset)
        if end and published and published.address not in overwritten:
            if not end.shortfall:
                return published.address
            overwritten.add(published.address)
    return None


def resolve_run(store: Store, reference: str) -> Run:
    """Return the run with this id, or else the newest run of the recipe with this name."""
    if re.fullmatch(records.ID, reference) and (run := find_run(store, reference)):
        return run
    if run := next(find_runs(store, run_ids(store, reference)), None):
        return run
    raise UnknownJob(f"There is no run or recipe {reference!r} in {store}; `warmbatch recipe status` lists them.")


def newest_runs(store: Store) -> Iterator[Run]:
    """Yield each recipe's newest run, and any older ones that are still queued."""
    for name in store.folders(keys.RECIPES):
        if newest := next(find_runs(store, run_ids(store, name)), None):
            yield newest
            yield from find_runs(store, (run_id for run_id in queued_run_ids(store, name) if run_id != newest.id))


def round_results(store: Store, run_id: str) -> Iterator[RoundResult]:
    """Yield the result of each finished round, in order."""
    for number in count():
        result = records.read(store, keys.RunKeys(run_id).round(number).result, RoundResult)
        if result is None:
            return
        yield result


def failure_log(store: Store, run: Run) -> NumberedLog[RunFailure]:
    return NumberedLog(store, run.keys.failures, RunFailure)
