"""Copies of a schedule's local inputs, for a store in a bucket, whose controllers cannot see this machine's files."""

import posixpath
import secrets
import shutil
from contextlib import suppress

from msgspec.structs import replace

from warmbatch.errors import StoreError
from warmbatch.fleet.schedules.records import Schedule
from warmbatch.jobs.formats.table import TABLE
from warmbatch.recipes.state.run_context import is_dated
from warmbatch.storage import keys
from warmbatch.storage.addresses import file_at, is_local, names_folder
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.startup_cache import digest_of


def local_inputs(schedule: Schedule) -> list[str]:
    return [address for address in _inputs(schedule) if is_local(address)]


def with_inputs_copied(store: Store, schedule: Schedule) -> Schedule:
    """Copy into new folders, so that the definition in force keeps its own copies whatever becomes of this one."""
    token = secrets.token_hex(4)
    folders = {each: keys.schedule_copy(schedule.name, digest_of(each)[:12], token) for each in local_inputs(schedule)}
    try:
        copies = {address: _copy(store, address, folder) for address, folder in folders.items()}
    except BaseException:
        with suppress(StoreError):  # Then the next change of the schedule deletes them.
            delete_copies(store, list(folders.values()), unless_read_by=[])
        raise
    if recipe_file := schedule.recipe_file:
        addresses = {path: copies.get(address, address) for path, address in recipe_file.addresses.items()}
        return replace(schedule, recipe_file=replace(recipe_file, addresses=addresses))
    return replace(schedule, input=copies.get(schedule.input or "", schedule.input))


def stored_copies(store: Store, name: str) -> list[str]:
    """Return the folder of each copy that the store has for this schedule."""
    place = keys.schedule_files(name)
    return [f"{place}{folder}/" for folder in store.folders(place)]


def delete_copies(store: Store, folders: list[str], *, unless_read_by: list[Schedule]) -> None:
    needed = [address for schedule in unless_read_by for address in _inputs(schedule)]
    for folder in folders:
        if not any(f"/{folder}" in f"{address}/" for address in needed):
            store.delete_all(folder)


def _inputs(schedule: Schedule) -> list[str]:
    return list(schedule.recipe_file.addresses.values()) if schedule.recipe_file else [schedule.input or ""]


def _copy(store: Store, address: str, folder: str) -> str:
    if is_dated(address):
        raise Refused(f"The controller cannot see {address} on this machine; give an s3:// address.")
    copy = f"{store}{folder}" + ("" if names_folder(address) else posixpath.basename(address))
    for path, file in TABLE.input_files(address):
        with file.open() as source, file_at(copy + path).replace_whole(option_name("store")) as target:
            shutil.copyfileobj(source, target)
    return copy
