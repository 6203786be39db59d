"""The controller's requests that workers restart with another engine."""

from typing import Any

import msgspec

from warmbatch.fleet.redis import redis_keys
from warmbatch.jobs.runner.fingerprint import PinnedEngine

_REQUEST_SECONDS = 30  # The controller repeats the requests that still hold.


def post_switches(client: Any, fleet: str, switches: dict[str, PinnedEngine]) -> None:
    """Replace all requests with these, which are by the workers' names."""
    client.set(redis_keys.switches(fleet), msgspec.json.encode(switches), ex=_REQUEST_SECONDS)


def read_switch(client: Any, fleet: str, worker: str) -> PinnedEngine | None:
    posted = client.get(redis_keys.switches(fleet))
    return msgspec.json.decode(posted, type=dict[str, PinnedEngine]).get(worker) if posted else None
