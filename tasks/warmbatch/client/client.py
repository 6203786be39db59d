"""The Python client; docs/reference/fleet/client.md is its manual. It needs neither torch nor Celery's worker."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmbatch.client.backend import ClientBackend, open_backend
from warmbatch.client.keywords import input_and_keywords_of, keywords_of
from warmbatch.errors import Reject, UnknownJob, WaitTimeout
from warmbatch.fleet.options import RetryOptions, SubmitOptions, UsageOptions
from warmbatch.fleet.polling import wait_for_end
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.jobs.formats.given_rows import Rows
from warmbatch.jobs.formats.registry import format_in_statistics
from warmbatch.jobs.options import check_options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import check_job_id
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.usage import UsageLine
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.options import as_keyword, default_spelling, option_name

if TYPE_CHECKING:
    import pyarrow as pa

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

_naming_keywords = default_spelling(as_keyword)  # A decorator. With it, errors name options as Python's keywords.


class Client:
    """A connection to a fleet."""

    @_naming_keywords
    def __init__(
        self,
        store: Address | None = None,
        broker: str | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
    ) -> None:
        """Take a store and a broker, or the address of `warmbatch serve` and a key. WARMBATCH_* variables fill gaps."""
        self._backend = open_backend(None if store is None else os.fspath(store), broker, url=url, api_key=api_key)

    @input_and_keywords_of(SubmitOptions)
    @_naming_keywords
    def submit(self, input: Address | Rows, **options: Any) -> "Job":
        """Store a Batch file or a table, or the rows of either, as a job. The options are `warmbatch submit`'s."""
        source = os.fspath(input) if isinstance(input, str | os.PathLike) else input
        return Job(self._backend, self._backend.submit(source, check_options(SubmitOptions, options)))

    def job(self, id: str) -> "Job":
        """Return the job with this id. If there is none, its methods raise `UnknownJob`."""
        return Job(self._backend, id)

    @_naming_keywords
    def find(self, key: str) -> "Job | None":
        """Return the job that was submitted with this idempotency key, or by the Celery task with this id."""
        job_id = self._backend.find(key)
        return Job(self._backend, job_id) if job_id else None

    @_naming_keywords
    def jobs(self, *, labels: Mapping[str, str] | None = None) -> Iterator[Status]:
        """Yield the status of each job that has all these labels, newest first. They are read as they are needed."""
        if not isinstance(labels, Mapping | None):
            raise Refused(f"{option_name('labels')} must be a dict of names and values, not {labels!r}.")
        return self._backend.jobs(labels or {})

    @_naming_keywords
    def latest_dataset(self, recipe: str) -> str | None:
        """Return the address of the folder that the recipe's newest complete run made."""
        return self._backend.latest_dataset(recipe)

    @_naming_keywords
    def publish_weights(self, model: str, weights: Address | Mapping[str, Any]) -> str:
        """Store a folder, an s3:// address or a `state_dict()`. Return the version, which `revision` can name."""
        return self._backend.publish_weights(model, os.fspath(weights) if isinstance(weights, os.PathLike) else weights)

    @_naming_keywords
    def workers(self) -> list[WorkerInfo]:
        """Return the live workers, and then those that failed or were lost in the last day."""
        return self._backend.workers()

    @keywords_of(UsageOptions)
    @_naming_keywords
    def usage(self, **options: Any) -> list[UsageLine]:
        """Return what the jobs that have ended used, by team and day, and with `label` by that label's values."""
        return self._backend.usage(check_options(UsageOptions, options))


class Job:
    """A job on the fleet. Get one from a `Client`."""

    def __init__(self, backend: ClientBackend, id: str) -> None:
        self._backend = backend
        self.id = id.removeprefix("batch_") if isinstance(id, str) else id
        check_job_id(self.id)

    def __repr__(self) -> str:
        return f"<warmbatch.Job {self.id}>"

    @_naming_keywords
    def status(self) -> Status:
        return self._backend.status(self.id)

    @_naming_keywords
    def wait(self, timeout: float | None = None, on_progress: Callable[[Status], object] | None = None) -> Status:
        """Return the final status, whatever its state. Raise `WaitTimeout` after that many seconds."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise Refused(f"{option_name('timeout')} must be seconds from 0 up, not {timeout!r}.")
        return wait_for_end(self.id, self.status, self._backend.cache, timeout, on_progress)

    @_naming_keywords
    def results(self) -> Iterator[Result]:
        """Yield every row of a job that has ended, or the finished rows of one that has not, in input order."""
        return self._backend.results(self.id)

    @_naming_keywords
    def table(self) -> "pa.Table":
        """Return those rows in memory: a table with its answers' columns, or a column for each field of `Result`."""
        import pyarrow as pa  # Arrow is slow to import.
        import pyarrow.parquet as pq

        if format_in_statistics(self.status()).lines_are_requests:
            rows = [vars(each) | {"line": json.dumps(each.line)} for each in self.results()]
            types = {"embedding": pa.list_(pa.float32()), "log_likelihood": pa.float64(), "score": pa.float64()}
            names = [field.name for field in fields(Result) if field.name != "probabilities"]  # Only a table has those.
            return pa.Table.from_pylist(rows, pa.schema((name, types.get(name, pa.string())) for name in names))
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder, "results.parquet"))
            return pq.read_table(path, memory_map=False)

    @_naming_keywords
    def save(self, output: Address, *, formula_guard: bool = True) -> int:
        """Write those rows to a path or an s3:// address, and return their number."""
        return self._backend.save(self.id, os.fspath(output), formula_guard)

    @_naming_keywords
    def pause(self) -> None:
        self._backend.set_paused(self.id, True)

    @_naming_keywords
    def resume(self) -> None:
        self._backend.set_paused(self.id, False)

    @_naming_keywords
    def cancel(self) -> None:
        """End the job now, and keep its finished rows. A job that has ended stays as it is."""
        self._backend.cancel(self.id)

    @keywords_of(RetryOptions)
    @_naming_keywords
    def retry(self, **options: Any) -> "Job":
        """Return a new job that reruns the failed rows, or those that were cut off. Its results are the whole set."""
        return Job(self._backend, self._backend.retry(self.id, check_options(RetryOptions, options)))

    @_naming_keywords
    def delete(self, *, with_retries: bool = False) -> None:
        """Stop the job and remove its rows and results from the store. An output that was written stays."""
        self._backend.delete(self.id, with_retries)
