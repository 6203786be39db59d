"""Stores a long constraint once for a job, and not with each of its rows."""

import xxhash
from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.request import Constraint

_SHORTEST = 512
_MAX_SHARED = 32  # Each costs a request for every shard that has it. Further ones stay in their rows.


class SharedConstraints:
    def __init__(self, store: Store, job_id: str) -> None:
        self._store = store
        self._job_id = job_id
        self._digests: dict[Constraint, str] = {}
        self._constraints: dict[str, Constraint] = {}

    def taken_out_of(self, row: Row) -> Row:
        """Return the row as a shard holds it."""
        if not row.request or not (constraint := row.request.constraint) or len(constraint.text) < _SHORTEST:
            return row
        if constraint not in self._digests:
            if len(self._digests) == _MAX_SHARED:
                return row
            digest = self._digests[constraint] = xxhash.xxh3_128_hexdigest(records.encode(constraint))
            records.write(self._store, keys.constraint(self._job_id, digest), constraint)
        return replace(row, request=replace(row.request, constraint=None), constraint_digest=self._digests[constraint])

    def put_into(self, row: Row) -> Row:
        """Return a shard's row as it was."""
        if not row.request or not (digest := row.constraint_digest):
            return row
        if digest not in self._constraints:
            self._constraints[digest] = records.require(self._store, keys.constraint(self._job_id, digest), Constraint)
        return replace(row, request=replace(row.request, constraint=self._constraints[digest]), constraint_digest="")
