"""A user's file in a bucket."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from warmbatch.bucket import Bucket, Upload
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
