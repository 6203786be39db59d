"""The Python client; docs/reference/fleet/client.md is its manual. It needs neither torch nor Celery's worker."""

import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

from warmbatch.client.backend import Backend
from warmbatch.client.direct import Direct
from warmbatch.errors import Reject, UnknownJob, WaitTimeout
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.polling import wait_for_end
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.jobs.create.given_rows import Rows
from warmbatch.jobs.options import check_options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import check_job_id
from warmbatch.jobs.results.objects import Result
from warmbatch_worker.errors import Refused, WarmbatchError

__all__ = [
    "Client",
    "Job",
    "Refused",
    "Reject",
    "Result",
    "Status",
    "UnknownJob",
    "WaitTimeout",
    "WarmbatchError",
    "WorkerInfo",
]

Address = str | os.PathLike[str]
Duration = float | str | timedelta  # Seconds, or such as "15m", "2h" and "7d".


class Client:
    def __init__(
        self,
        store: Address | None = None,
        broker: str | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
    ) -> None:
        """A store and a broker, or the address of `warmbatch serve` and a key. WARMBATCH_* variables fill the gaps."""
        is_direct = store is not None or broker is not None
        if url is None and not is_direct:
            url, is_direct = os.environ.get("WARMBATCH_URL"), bool(os.environ.get("WARMBATCH_STORE"))
        if url and is_direct:
            raise Refused("--url cannot be combined with --store or --broker; leave one out, or unset its variable.")
        if api_key and not url:
            raise Refused("An API key is for `warmbatch serve`; give its url too.")
        self._backend: Backend
        if url:
            from warmbatch.client.remote import Remote  # httpx is slow to import.

            self._backend = Remote(url, api_key or os.environ.get("WARMBATCH_API_KEY"))
        else:
            store = os.environ.get("WARMBATCH_STORE") if store is None else os.fspath(store)
            self._backend = Direct(Connection(store, os.environ.get("WARMBATCH_BROKER") if broker is None else broker))

    def submit(
        self,
        input: Address | Rows,
        *,
        model: str | None = None,
        revision: str | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
        adapters: list[str] | None = None,
        output: str | None = None,
        seed: int = 0,
        max_tokens: int | None = None,
        max_failed: float | None = None,
        shard_rows: int | None = None,
        priority: int = 0,
        labels: dict[str, str] | None = None,
        deadline: Duration | None = None,
        retention: Duration | None = None,
        idempotency_key: str | None = None,
        team: str | None = None,
        **input_options: Any,
    ) -> "Job":
        """Store a Batch file or a table, or the rows of either, as a job. The options are `warmbatch submit`'s."""
        given = locals()
        named = {name: given[name] for name in SubmitOptions.model_fields if name in given}
        options = check_options(SubmitOptions, named | input_options)
        rows = os.fspath(input) if isinstance(input, str | os.PathLike) else input
        return Job(self._backend, self._backend.submit(rows, options))

    def job(self, id: str) -> "Job":
        """If there is no such job, its methods raise `UnknownJob`."""
        check_job_id(id := id.removeprefix("batch_") if isinstance(id, str) else id)
        return Job(self._backend, id)

    def find(self, key: str) -> "Job | None":
        """The job that was submitted with this idempotency key, or by the Celery task with this id."""
        job_id = self._backend.find(key)
        return Job(self._backend, job_id) if job_id else None

    def jobs(self, *, labels: Mapping[str, str] | None = None) -> Iterator[Status]:
        """Newest first, read as they are needed. With labels, those that have them all."""
        if not isinstance(labels, Mapping | None):
            raise Refused(f"The labels must be a dict of names and values, not {labels!r}.")
        return self._backend.jobs(labels or {})

    def latest_dataset(self, recipe: str) -> str | None:
        """The address of the folder that the recipe's newest complete run made."""
        return self._backend.latest_dataset(recipe)

    def publish_weights(self, model: str, weights: Address | Mapping[str, Any]) -> str:
        """A folder, an s3:// address or a `state_dict()`. Returns their version, which a job's `revision` can name."""
        return self._backend.publish_weights(model, os.fspath(weights) if isinstance(weights, os.PathLike) else weights)

    def workers(self) -> list[WorkerInfo]:
        """The live ones, then those that failed or were lost in the last day."""
        return self._backend.workers()


class Job:
    """Get one from a `Client`."""

    def __init__(self, backend: Backend, id: str) -> None:
        self._backend = backend
        self.id = id

    def __repr__(self) -> str:
        return f"<warmbatch.Job {self.id}>"

    def status(self) -> Status:
        return self._backend.status(self.id)

    def wait(self, timeout: float | None = None, on_progress: Callable[[Status], object] | None = None) -> Status:
        """Returns the final status, whatever its state. Raises `WaitTimeout` after that many seconds."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise Refused(f"The timeout must be seconds from 0 up, not {timeout!r}.")
        return wait_for_end(self.id, self.status, self._backend.board, timeout, on_progress)

    def results(self) -> Iterator[Result]:
        """In input order: every row of a job that has ended, and the finished rows of one that has not."""
        return self._backend.results(self.id)

    def save(self, output: Address, *, formula_guard: bool = True) -> int:
        """Write those rows to a path or an s3:// address. Returns their number."""
        return self._backend.save(self.id, os.fspath(output), formula_guard)

    def pause(self) -> None:
        self._backend.set_paused(self.id, True)

    def resume(self) -> None:
        self._backend.set_paused(self.id, False)

    def cancel(self) -> None:
        """The finished rows are kept. It does nothing to a job that has ended."""
        self._backend.cancel(self.id)

    def retry(
        self,
        *,
        cut_off: bool = False,
        max_tokens: int | None = None,
        output: str | None = None,
        priority: int | None = None,
        deadline: Duration | None = None,
    ) -> "Job":
        """A new job that reruns the failed rows, or those that were cut off, and whose results are the whole set."""
        given = locals()
        options = check_options(RetryOptions, {name: given[name] for name in RetryOptions.model_fields})
        return Job(self._backend, self._backend.retry(self.id, options))

    def delete(self, *, with_retries: bool = False) -> None:
        """Stop the job and remove its rows and results from the store. An output that was written stays."""
        self._backend.delete(self.id, with_retries)
