"""A user's file or folder in a bucket."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, cast

from warmbatch.bucket import Bucket, Upload
from warmbatch.files.base import FINISHED, Contents, File, check_holds_only
from warmbatch.files.local import local_copy
from warmbatch_worker.errors import Refused, store_errors_refused


class S3File:
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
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

    def check_writable(self, flag: str) -> None:
        with store_errors_refused(), Upload(self._bucket, self._key) as upload:
            upload.begin()

    @contextmanager
    def replace_whole(self, flag: str) -> Iterator[IO[bytes]]:
        with Upload(self._bucket, self._key) as upload:
            yield cast(IO[bytes], upload)
            upload.finish()

    def beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.identity), name)


class S3Folder:
    def __init__(self, bucket: Bucket, prefix: str, contents: Contents) -> None:
        self._bucket, self._prefix, self._contents = bucket, prefix, contents
        self.identity = f"s3://{bucket.name}/{prefix}".rstrip("/")

    def __str__(self) -> str:
        return f"{self.identity}/"

    def files(self) -> dict[str, File]:
        with store_errors_refused():
            keys = [key for key in self._bucket.list(self._prefix) if not key.endswith("/")]
        return {key.removeprefix(self._prefix): S3File(self._bucket, key) for key in keys}

    def check_writable(self, flag: str) -> None:
        if not self._prefix:
            raise Refused(f"Cannot write {self}: it is a whole bucket; give {flag} a folder in it.")
        check_holds_only(self._contents, self, flag)
        S3File(self._bucket, self._prefix + FINISHED).check_writable(flag)

    @contextmanager
    def replace_whole(self, flag: str) -> Iterator[Callable[[str], File]]:
        """A bucket cannot swap several objects at once, so a mark says when they are whole."""
        check_holds_only(self._contents, self, flag)
        old = set(self.files())
        if FINISHED in old:
            self._bucket.delete(self._prefix + FINISHED)

        def part(name: str) -> File:
            old.discard(name)
            return S3File(self._bucket, self._prefix + name)

        yield part
        for name in old - {FINISHED}:
            self._bucket.delete(self._prefix + name)
        self._bucket.put(self._prefix + FINISHED, b"", create_only=False)

    def beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.identity), name)
