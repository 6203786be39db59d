"""Opens what a user names: a local path, `s3://bucket/key` or `hf://datasets/…`.

boto3 is slow to import, so only a bucket loads it.
"""

import os
import re
from pathlib import Path

from warmbatch.errors import store_errors_refused
from warmbatch.storage.files.base import File, Folder
from warmbatch.storage.files.hub import HubFile, HubFolder, HubPlace
from warmbatch.storage.files.local import LocalFile, LocalFolder
from warmbatch.storage.files.ownership import LegacyLayout
from warmbatch.storage.store.base import Store
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused

_S3 = re.compile(r"s3://([\w.-]+)(?:/(.*))?", re.DOTALL)


def file_at(address: str) -> File:
    if match := _S3.fullmatch(address):
        from warmbatch.storage.files.s3 import S3File
        from warmbatch.storage.s3.client import Bucket

        return S3File(Bucket(match[1]), match[2] or "")
    return HubFile(HubPlace.at(address)) if is_on_hub(address) else LocalFile(_path(address))


def folder_at(address: str, legacy_layout: LegacyLayout | None = None, *, is_public: bool = False) -> Folder:
    """`is_public` says who may read a folder that is written to the Hub."""
    if is_on_hub(address):
        return HubFolder(HubPlace.at(address), is_public=is_public)
    if is_remote(address):
        from warmbatch.storage.files.s3 import S3Folder
        from warmbatch.storage.s3.client import Bucket

        name, prefix = split_remote(address)
        return S3Folder(Bucket(name), prefix, legacy_layout)
    return LocalFolder(_path(address), legacy_layout)


def names_folder(address: str) -> bool:
    if is_on_hub(address):
        return address.endswith("/") or "*" in address or not HubPlace.at(address).path
    if is_remote(address):
        return address.endswith("/") or not split_remote(address)[1]
    return address.endswith("/") or os.path.isdir(_path(address))  # noqa: PTH112 (never raises)


def overlap(one: str, other: str) -> bool:
    """Return whether two identities are the same, or one is inside the other."""
    return is_within(one, other) or is_within(other, one)


def is_within(inner: str, outer: str) -> bool:
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


def is_remote(address: str) -> bool:
    """Return whether the address is in a bucket."""
    return bool(_S3.fullmatch(address))


def is_on_hub(address: str) -> bool:
    return address.startswith("hf://")


def is_local(address: str) -> bool:
    """Return whether the address means something else on another machine."""
    return not is_remote(address) and not is_on_hub(address)


def split_remote(address: str) -> tuple[str, str]:
    """Return the bucket, and the prefix with a slash at its end."""
    if not (match := _S3.fullmatch(address)):
        raise Refused(f"{address!r} is not an address such as s3://bucket/folder.")
    prefix = (match[2] or "").strip("/")
    return match[1], f"{prefix}/" if prefix else ""


def store_at(address: str) -> Store:
    """Return the store at the address, checked and ready for writing."""
    store = unchecked_store_at(address)
    with store_errors_refused():
        store.prepare()
    return store


def unchecked_store_at(address: str, fail_fast: bool = False) -> Store:
    if match := _S3.fullmatch(address):
        from warmbatch.storage.s3.client import Bucket
        from warmbatch.storage.store.s3 import S3Store

        return S3Store(Bucket(match[1], fail_fast), match[2] or "")
    return DirectoryStore(_path(address))


def _path(address: str) -> Path:
    if not address or "://" in address:
        raise Refused(f"{address!r} is neither a path nor an address such as s3://bucket/key.")
    return Path(os.path.expanduser(address))  # noqa: PTH111 (never raises)
