"""A run's own copy of the images that its source names, so that it goes on unchanged whatever happens to them."""

from collections.abc import Iterable

import msgspec

from warmbatch.concurrency import in_parallel
from warmbatch.formats.images.checks import bad_image
from warmbatch.formats.images.sources import ImageSource
from warmbatch.jobs.images import address_digest
from warmbatch.storage import records
from warmbatch.storage.keys import RunKeys
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.result import Failure

_THREADS = 8


class RunImages:
    """For each address it keeps the bytes, or why there are none."""

    def __init__(self, store: Store, keys: RunKeys) -> None:
        self._store = store
        self._keys = keys

    def copy(self, source: ImageSource, addresses: Iterable[str]) -> None:
        def copy_one(address: str) -> None:
            key = self._keys.image(address_digest(address))
            if records.exists(self._store, key):
                return
            outcome: bytes | Failure
            try:
                outcome = source.read(address)
            except BadRequest as error:
                outcome = Failure.of(error)
            records.write_bytes(self._store, key, msgspec.msgpack.encode(outcome))

        for _ in in_parallel(copy_one, addresses, _THREADS):
            pass

    def read(self, address: str) -> bytes:
        stored = records.read_bytes(self._store, self._keys.image(address_digest(address)))
        if stored is None:
            raise bad_image("is named by a column that the source does not have; give `image` one of the source's")
        outcome: bytes | Failure = msgspec.msgpack.decode(stored, type=bytes | Failure)
        if isinstance(outcome, Failure):
            raise BadRequest(outcome.message, outcome.param, "invalid_image")  # A run never fetches it again.
        return outcome
