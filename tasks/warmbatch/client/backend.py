"""The interface of both."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs.create.given_rows import Rows
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.results.objects import Result


class Backend(Protocol):
    """Its calls are those of `Client` and `Job`, with jobs by their ids."""

    @property
    def board(self) -> StateCache | None:
        """Where there is one, waiting is quicker."""

    def submit(self, input: str | Rows, options: SubmitOptions) -> str: ...

    def find(self, key: str) -> str | None: ...

    def jobs(self, labels: Mapping[str, str]) -> Iterator[Status]: ...

    def latest_dataset(self, recipe: str) -> str | None: ...

    def publish_weights(self, model: str, weights: str | Mapping[str, Any]) -> str: ...

    def workers(self) -> list[WorkerInfo]: ...

    def status(self, job_id: str) -> Status: ...

    def results(self, job_id: str) -> Iterator[Result]: ...

    def save(self, job_id: str, output: str, formula_guard: bool) -> int: ...

    def set_paused(self, job_id: str, paused: bool) -> None: ...

    def cancel(self, job_id: str) -> None: ...

    def retry(self, job_id: str, options: RetryOptions) -> str: ...

    def delete(self, job_id: str, with_retries: bool) -> None: ...
