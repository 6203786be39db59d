"""The Python client; docs/client.md is its manual. It needs neither torch nor Celery's worker."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

from warmbatch.errors import Reject, UnknownJob, WaitTimeout
from warmbatch.fleet import steering, submitting
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.roster import WorkerInfo, read_workers
from warmbatch.fleet.waiting import wait_for_end
from warmbatch.fleet.watching import read_status
from warmbatch.jobs import records
from warmbatch.jobs.export import check_output, export, output_at
from warmbatch.jobs.options import check_options
from warmbatch.jobs.results import Result, read_results
from warmbatch.jobs.status import Status
from warmbatch.jobs.submission import job_under
from warmbatch.parallel import in_parallel
from warmbatch.recipes.records import Published, latest_complete
from warmbatch.store import keys
from warmbatch_worker.errors import Damaged, Refused, WarmbatchError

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

log = logging.getLogger(__name__)

Address = str | os.PathLike[str]
Duration = float | str | timedelta  # Seconds, or such as "15m", "2h" and "7d".


class Client:
    def __init__(self, store: Address | None = None, broker: str | None = None) -> None:
        """They default to WARMBATCH_STORE and WARMBATCH_BROKER."""
        store = os.environ.get("WARMBATCH_STORE") if store is None else os.fspath(store)
        self._connection = Connection(store, os.environ.get("WARMBATCH_BROKER") if broker is None else broker)

    def submit(
        self,
        input: Address | Iterable[Mapping[str, Any]],
        *,
        model: str | None = None,
        revision: str | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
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
        **input_options: Any,
    ) -> "Job":
        """Store a Batch file or a table, or the rows of either, as a job. The options are `warmbatch submit`'s."""
        given = locals()
        named = {name: given[name] for name in SubmitOptions.model_fields if name in given}
        options = check_options(SubmitOptions, named | input_options)
        rows = os.fspath(input) if isinstance(input, str | os.PathLike) else input
        with self._connection.submitting() as (store, board):
            return Job(self._connection, submitting.submit(store, board, rows, options).id)

    def job(self, id: str) -> "Job":
        """If there is no such job, its methods raise `UnknownJob`."""
        records.check_job_id(id)
        return Job(self._connection, id)

    def find(self, key: str) -> "Job | None":
        """The job that was submitted with this idempotency key, or by the Celery task with this id."""
        job = job_under(self._connection.store, key)
        return Job(self._connection, job.id) if job else None

    def jobs(self, *, labels: Mapping[str, str] | None = None) -> Iterator[Status]:
        """Newest first, read as they are needed. With labels, those that have them all."""
        if not isinstance(labels, Mapping | None):
            raise Refused(f"The labels must be a dict of names and values, not {labels!r}.")
        store, board = self._connection.store, self._connection.board

        def status(job_id: str) -> Status | None:
            try:
                job = records.find_job(store, job_id)
                return (
                    read_status(store, board, job)
                    if job and (labels or {}).items() <= job.terms.labels.items()
                    else None
                )
            except (Damaged, Refused) as error:
                log.warning(f"Skipping a job: {error}")
                return None

        return filter(None, in_parallel(status, store.folders(keys.JOBS), 8))

    def latest_dataset(self, recipe: str) -> str | None:
        """The address of the folder that the recipe's newest complete run made."""
        store = self._connection.store
        run = latest_complete(store, recipe)
        return records.require(store, run.keys.published, Published).address if run else None

    def workers(self) -> list[WorkerInfo]:
        """The live ones, then those that failed or were lost in the last day."""
        with self._connection.required_board() as board:
            return read_workers(board.redis, board.fleet if self._connection.has_store else None, board.now())


class Job:
    """Get one from a `Client`."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._connection = connection
        self.id = id

    def __repr__(self) -> str:
        return f"<warmbatch.Job {self.id}>"

    def status(self) -> Status:
        return read_status(self._connection.store, self._connection.board, self._record())

    def wait(self, timeout: float | None = None, on_progress: Callable[[Status], object] | None = None) -> Status:
        """Returns the final status, whatever its state. Raises `WaitTimeout` after that many seconds."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise Refused(f"The timeout must be seconds from 0 up, not {timeout!r}.")
        return wait_for_end(self.id, self.status, self._connection.board, timeout, on_progress)

    def results(self) -> Iterator[Result]:
        """In input order: every row of a job that has ended, and the finished rows of one that has not."""
        return read_results(self._connection.store, self._record())

    def save(self, output: Address, *, formula_guard: bool = True) -> int:
        """Write those rows to a path or an s3:// address. Returns their number."""
        job = self._record()
        check_output(place := output_at(os.fspath(output), job.question is not None), job.question is not None)
        return export(self._connection.store, job, place, formula_guard and job.terms.formula_guard).totals.rows

    def pause(self) -> None:
        steering.set_paused(self._connection, self._record(), True)

    def resume(self) -> None:
        steering.set_paused(self._connection, self._record(), False)

    def cancel(self) -> None:
        """The finished rows are kept. It does nothing to a job that has ended."""
        steering.cancel(self._connection, self._record())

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
        with self._connection.submitting() as (store, board):
            return Job(self._connection, submitting.submit_retry(store, board, self._record(), options).id)

    def delete(self, *, with_retries: bool = False) -> None:
        """Stop the job and remove its rows and results from the store. An output that was written stays."""
        steering.delete(self._connection, self.id, with_retries)

    def _record(self) -> records.Job:
        return records.read_job(self._connection.store, self.id)
