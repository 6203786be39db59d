"""A user's file or folder in a bucket."""

import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from warmbatch.errors import store_errors_refused
from warmbatch.storage.files.base import FINISHED, File
from warmbatch.storage.files.local import LocalFolder, local_copy, staged_parts
from warmbatch.storage.files.ownership import LISTING, LegacyLayout, check_is_ours, listing
from warmbatch.storage.s3.client import Bucket, ObjectWriter
from warmbatch_worker.errors import Refused


class S3File:
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self.identity = f"s3://{bucket.name}/{key}"
        if not posixpath.basename(key):
            raise Refused(f"{self} names no file; add one, as in s3://{bucket.name}/folder/name.jsonl.")

    def __str__(self) -> str:
        return self.identity

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with store_errors_refused():
            if (stream := self._bucket.read(self._key)) is None:
                raise Refused(f"Cannot read the input {self}: there is no such object; check the address.")
            with stream:
                copy = local_copy(stream, str(self))
        with copy:
            yield copy

    def check_writable(self, option: str) -> None:
        with store_errors_refused(), ObjectWriter(self._bucket, self._key) as upload:
            upload.begin()

    @contextmanager
    def replace_whole(self, option: str) -> Iterator[IO[bytes]]:
        with ObjectWriter(self._bucket, self._key) as upload:
            yield cast(IO[bytes], upload)
            upload.finish()

    def beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.identity), name)


class S3Folder:
    def __init__(self, bucket: Bucket, prefix: str, legacy_layout: LegacyLayout | None = None) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._legacy_layout = legacy_layout
        self.identity = f"s3://{bucket.name}/{prefix}".rstrip("/")

    def __str__(self) -> str:
        return f"{self.identity}/"

    def files(self) -> dict[str, File]:
        return {name: S3File(self._bucket, self._prefix + name) for name in self.sizes()}

    def sizes(self) -> dict[str, int]:
        with store_errors_refused():
            sizes = self._bucket.sizes(self._prefix)
        return {key.removeprefix(self._prefix): size for key, size in sizes.items() if not key.endswith("/")}

    def check_writable(self, option: str) -> None:
        if not self._prefix:
            raise Refused(f"Cannot write {self}: it is a whole bucket; give {option} a folder in it.")
        check_is_ours(self, self._legacy_layout, option)
        S3File(self._bucket, self._prefix + FINISHED).check_writable(option)

    @contextmanager
    def replace_whole(self, option: str) -> Iterator[Callable[[str], File]]:
        """Make the parts on this machine and then upload them, so the old ones stay unless all new ones are ready."""
        with staged_parts() as (staging, part):
            yield part
            self._upload(LocalFolder(staging), option)

    def beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.identity), name)

    def _upload(self, staged: LocalFolder, option: str) -> None:
        """Upload the parts. A bucket cannot swap several objects at once, so a marker says when they are whole."""
        check_is_ours(self, self._legacy_layout, option)
        old = self.sizes()
        new = staged.sizes()
        self._put(LISTING, listing([*old.items(), *new.items()]))  # Wherever this stops, every part is listed.
        if FINISHED in old:
            self._bucket.delete(self._prefix + FINISHED)
        for name, file in sorted(staged.files().items()):
            with file.open() as source, S3File(self._bucket, self._prefix + name).replace_whole(option) as target:
                shutil.copyfileobj(source, target)
        for name in old.keys() - new.keys() - {LISTING, FINISHED}:
            self._bucket.delete(self._prefix + name)
        self._put(LISTING, listing(new.items()))
        self._put(FINISHED, b"")

    def _put(self, name: str, content: bytes) -> None:
        self._bucket.put(self._prefix + name, content, create_only=False)
