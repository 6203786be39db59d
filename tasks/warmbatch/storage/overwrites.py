"""Refuses an output that would overwrite or delete what a command reads, another output, or a store."""

import os
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from warmbatch.storage import keys
from warmbatch.storage.addresses import is_local, is_remote, is_within, overlap
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch_worker.checkpoints.source import KINDS, files_in
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


class NamedPath(NamedTuple):
    """A file or folder, with what the user calls it, such as `--stats` or `the input`."""

    role: str
    address: str


def check_overwrites(writes: Iterable[NamedPath], reads: Iterable[NamedPath] = (), store: str | None = None) -> None:
    """Refuse any write that overlaps a read, another write or a store. A folder stands for all that it will hold."""
    outputs = list(writes)
    for output, other in combinations(outputs, 2):
        _check_apart(output, other)
    for read in reads:
        if store:
            _check_store_is_not_read(store, read)
        for output in outputs:
            for each in (read, *_linked_files(read)):
                _check_apart(output, each)
    for output in outputs:
        _check_spares_stores(output, store)


def model_files(role: str, name: str) -> list[NamedPath]:
    """Return the files that are read of a model in a local folder. Results may be written beside them."""
    if is_remote(name):
        return [NamedPath(role, name)]
    if not os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (they never raise)
        return []
    return [NamedPath(role, str(path)) for kind in KINDS for path in files_in(Path(folder), kind)]


def _check_apart(output: NamedPath, other: NamedPath) -> None:
    one = _identity(output.address)
    two = _identity(other.address)
    remedy = f"choose another {output.role}"
    if one == two or _are_one_file(one, two):
        raise Refused(
            f"{output.role} and {other.role} must be different files, but both are {other.address}; {remedy}."
        )
    inner, outer = (output, other) if is_within(one, two) else (other, output)
    if overlap(one, two) and not os.path.isfile(_identity(outer.address)):  # noqa: PTH113 (never raises)
        raise Refused(
            f"Cannot write {output.address}: {outer.role} is a folder, and {inner.role} is inside the folder "
            f"{outer.address}, so one would overwrite the other; {remedy}."
        )


def _check_spares_stores(output: NamedPath, store: str | None) -> None:
    """Refuse an output under a name that a store uses. Other files may share the store's folder."""
    identity = _identity(output.address)
    used = [f"{_identity(store)}/{name}" for name in keys.TOP_LEVEL] if store else []
    if DEFAULT_STORE in identity.split("/") or any(overlap(identity, each) for each in used):
        raise Refused(
            f"{output.role} is {output.address}, which would overwrite records of the store; choose another "
            f"{output.role} or {option_name('store')}."
        )


def _check_store_is_not_read(store: str, read: NamedPath) -> None:
    inner = _identity(store)
    outer = _identity(read.address)
    is_skipped = any(name.startswith((".", "_")) for name in inner.removeprefix(outer).split("/"))
    if is_within(inner, outer) and not is_skipped:
        raise Refused(
            f"The store {store} would be read as a part of {read.role}; choose another {option_name('store')}."
        )


def _linked_files(read: NamedPath) -> Iterator[NamedPath]:
    """Yield what a local folder reaches through symbolic links."""
    for folder, folders, files in os.walk(_identity(read.address)):
        paths = (Path(folder, name) for name in (*folders, *files))
        yield from (NamedPath(read.role, str(path)) for path in paths if os.path.islink(path))  # noqa: PTH114


def _identity(address: str) -> str:
    if not is_local(address):
        return address.rstrip("/")
    return os.path.realpath(os.path.expanduser(address))  # noqa: PTH111


def _are_one_file(one: str, other: str) -> bool:
    """Return whether two paths name one file, as they can on a file system that ignores letter case."""
    try:
        return Path(one).samefile(other)
    except OSError:
        return False
