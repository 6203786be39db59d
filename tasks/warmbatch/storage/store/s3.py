"""A store below a prefix of an S3 bucket."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from warmbatch.concurrency import in_parallel
from warmbatch.storage.s3.client import Bucket
from warmbatch.storage.store.base import PROBE_KEY
from warmbatch_worker.errors import Refused

_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")  # The second is for their access points.


class S3Store:
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""

    def __str__(self) -> str:
        return f"s3://{self._bucket.name}/{self._prefix}"

    def prepare(self) -> None:
        if self._bucket.name.endswith(_DIRECTORY_BUCKET_SUFFIXES):
            raise Refused(
                f"{self} is in a directory bucket (S3 Express), which does not list keys in order; keep the store in "
                "a general purpose bucket."
            )
        if self.create(PROBE_KEY, []) and self.create(PROBE_KEY, []):
            raise Refused(
                f"{self} ignores create-only writes (If-None-Match), so rows could be lost or doubled; use a store "
                "that honours them, such as Amazon S3 or MinIO, or a directory."
            )

    def get(self, key: str) -> BinaryIO | None:
        return self._bucket.read(self._prefix + key)

    def create(self, key: str, content: Iterable[bytes]) -> bool:
        # One request is enough: no record is larger than a shard, and `prepare` has not tried the multipart route.
        return self._bucket.put(self._prefix + key, b"".join(content), create_only=True)

    def list(self, prefix: str) -> Iterator[str]:
        return (key.removeprefix(self._prefix) for key in self._bucket.list(self._prefix + prefix))

    def names(self, prefix: str, after: str = "", at_once: int = 1000) -> Iterator[str]:
        start = {"StartAfter": self._prefix + prefix + after} if after else {}
        listed = self._bucket.list(self._prefix + prefix, MaxKeys=min(at_once, 1000), **start)
        return (key.rpartition("/")[2] for key in listed)

    def folders(self, prefix: str) -> Iterator[str]:
        return (folder.split("/")[-2] for folder in self._bucket.folders(self._prefix + prefix))

    def size(self, prefix: str) -> int:
        return sum(self._bucket.sizes(self._prefix + prefix).values())

    def delete(self, key: str) -> None:
        self._bucket.delete(self._prefix + key)

    def remove_if_empty(self, prefix: str) -> None:
        """A bucket has no folders."""

    def delete_all(self, prefix: str) -> None:
        # DeleteObjects would be faster, but some compatible stores refuse its checksum.
        for _ in in_parallel(self.delete, self.list(prefix)):
            pass
