"""The interface that the client calls, and the choice between its two implementations."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from warmbatch.client.direct import DirectBackend
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RetryOptions, SubmitOptions, UsageOptions
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs.formats.given_rows import Rows
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.usage import UsageLine
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


class ClientBackend(Protocol):
    """The calls of `Client` and `Job`, with jobs named by their ids and with options that have been checked."""

    @property
    def cache(self) -> StateCache | None:
        """Return the state cache if Redis can be reached, which makes waiting quicker."""

    def submit(self, input: str | Rows, options: SubmitOptions) -> str: ...

    def find(self, key: str) -> str | None: ...

    def jobs(self, labels: Mapping[str, str]) -> Iterator[Status]: ...

    def latest_dataset(self, recipe: str) -> str | None: ...

    def publish_weights(self, model: str, weights: str | Mapping[str, Any]) -> str: ...

    def workers(self) -> list[WorkerInfo]: ...

    def usage(self, options: UsageOptions) -> list[UsageLine]: ...

    def status(self, job_id: str) -> Status: ...

    def results(self, job_id: str) -> Iterator[Result]: ...

    def save(self, job_id: str, output: str, formula_guard: bool) -> int: ...

    def set_paused(self, job_id: str, paused: bool) -> None: ...

    def cancel(self, job_id: str) -> None: ...

    def retry(self, job_id: str, options: RetryOptions) -> str: ...

    def delete(self, job_id: str, with_retries: bool) -> None: ...


def open_backend(
    store: str | None, broker: str | None, *, url: str | None = None, api_key: str | None = None
) -> ClientBackend:
    """Return the backend for a store and a broker, or for a server's address. WARMBATCH_* variables fill the gaps."""
    is_direct = store is not None or broker is not None
    if url is None and not is_direct:
        url = os.environ.get("WARMBATCH_URL")
        is_direct = bool(os.environ.get("WARMBATCH_STORE"))
    if url and is_direct:
        raise Refused(
            f"{option_name('url')} cannot be combined with {option_name('store')} or {option_name('broker')}; "
            "leave one out, or unset its variable."
        )
    if url:
        from warmbatch.client.remote import RemoteBackend  # httpx is slow to import.

        return RemoteBackend(url, api_key or os.environ.get("WARMBATCH_API_KEY"))
    if api_key:
        raise Refused(f"An API key is for `warmbatch serve`; give its {option_name('url')} too.")
    if store is None:
        store = os.environ.get("WARMBATCH_STORE")
    if broker is None:
        broker = os.environ.get("WARMBATCH_BROKER")
    return DirectBackend(Connection(store, broker))
