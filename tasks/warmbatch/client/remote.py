"""The backend that goes through `warmbatch serve`, with only its address and a team's key."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

import msgspec

from warmbatch.client.http import ApiConnection, Conflict
from warmbatch.errors import UnknownJob
from warmbatch.fleet.options import RetryOptions, SubmitOptions, UsageOptions
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.jobs.formats.given_rows import Rows, RowsFile
from warmbatch.jobs.formats.registry import format_for_options, format_in_statistics
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.usage import UsageLine
from warmbatch.notes import note
from warmbatch.storage.files.base import File
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.options import option_name

_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000


class RemoteBackend:
    cache = None

    def __init__(self, url: str, key: str | None) -> None:
        self._server = ApiConnection(url, key)
        self._call = self._server.call

    def submit(self, input: str | Rows, options: SubmitOptions) -> str:
        body = _request_body(options)
        source = input if isinstance(input, str) else RowsFile(input)
        job_format = format_for_options(options)
        job_format.check_options(options)
        files = job_format.input_files(source)
        with ExitStack() as cleanup:
            ids = [self._upload(path or PurePath(str(file)).name, file, cleanup) for path, file in files]
            job_id = _job_id(self._call("POST", "/jobs", json={"input_file_ids": ids, "options": body}))
        self._wait_for_validation(job_id)
        return job_id

    def find(self, key: str) -> str | None:
        return next((status["job"] for status in self._call("GET", "/jobs", params={"key": key})["data"]), None)

    def jobs(self, labels: Mapping[str, str]) -> Iterator[Status]:
        query: dict[str, Any] = {}
        while True:
            page = self._call("GET", "/jobs", params=query)
            statuses = msgspec.convert(page["data"], list[Status])
            yield from (status for status in statuses if labels.items() <= status.labels.items())
            if not page["has_more"]:
                return
            query = {"after": statuses[-1].job, "limit": 100}

    def latest_dataset(self, recipe: str) -> str | None:
        with suppress(UnknownJob):
            return str(self._call("GET", f"/datasets/{quote(recipe, safe='')}"))
        return None

    def publish_weights(self, model: str, weights: str | Mapping[str, Any]) -> str:
        raise Refused("Weights change every team's answers, so the API takes none; give the client a store instead.")

    def workers(self) -> list[WorkerInfo]:
        return msgspec.convert(self._call("GET", "/fleet")["workers"], list[WorkerInfo])

    def usage(self, options: UsageOptions) -> list[UsageLine]:
        if options.team and options.team != self._call("GET", "/fleet")["team"]:
            raise Refused(f"The key decides the team; leave out {option_name('team')}.")
        query = options.model_dump(exclude={"team"}, exclude_none=True)
        return msgspec.convert(self._call("GET", "/usage", params=query), list[UsageLine])

    def status(self, job_id: str) -> Status:
        return msgspec.convert(self._call("GET", f"/batches/{job_id}/statistics"), Status)

    def results(self, job_id: str) -> Iterator[Result]:
        _, blocks = self._server.download(f"/batches/{job_id}/results", format="objects")
        return (msgspec.json.decode(line, type=Result) for line in _lines(blocks))

    def save(self, job_id: str, output: str, formula_guard: bool) -> int:
        job_format = format_in_statistics(self.status(job_id))
        place = job_format.check_output(output)
        kind = job_format.file_type_of(place)
        headers, blocks = self._server.download(f"/batches/{job_id}/results", format=kind, formula_guard=formula_guard)
        place.write(blocks)
        return int(headers["x-warmbatch-rows"])

    def set_paused(self, job_id: str, paused: bool) -> None:
        self._call("POST", f"/batches/{job_id}/{'pause' if paused else 'resume'}")

    def cancel(self, job_id: str) -> None:
        with suppress(Conflict):
            self._call("POST", f"/batches/{job_id}/cancel")

    def retry(self, job_id: str, options: RetryOptions) -> str:
        return _job_id(self._call("POST", f"/batches/{job_id}/retry", json=_request_body(options)))

    def delete(self, job_id: str, with_retries: bool) -> None:
        self._call("DELETE", f"/batches/{job_id}", params={"with_retries": with_retries})

    def _upload(self, name: str, file: File, cleanup: ExitStack) -> str:
        """Upload a file in parts, so that a broken connection costs only one of them. Return the file's id."""
        with file.open() as stream:
            size = os.fstat(stream.fileno()).st_size
            body = {"bytes": size, "filename": name, "mime_type": "application/octet-stream", "purpose": "batch"}
            upload = f"/uploads/{self._call('POST', '/uploads', json=body)['id']}"
            stream.seek(0)
            parts = []
            while block := stream.read(max(_PART_BYTES, size // _MAX_PARTS)):
                parts.append(self._call("POST", f"{upload}/parts", files={"data": block})["id"])
        file_id: str = self._call("POST", f"{upload}/complete", json={"part_ids": parts})["file"]["id"]
        cleanup.callback(self._discard, file_id)
        return file_id

    def _discard(self, file_id: str) -> None:
        """Delete an uploaded file. The server keeps its content for as long as the job needs it."""
        with suppress(WarmbatchError):
            self._call("DELETE", f"/files/{file_id}")

    def _wait_for_validation(self, job_id: str) -> None:
        """Wait until the input has been checked, so that a wrong one is refused as it is without the API.

        A job that waits for something, such as a controller, is not being checked, and is left as it is.
        """
        pause = 0.05
        status = self.status(job_id)
        while not (status.is_final or status.rows.total or status.waiting_for):
            pause = min(2.0, pause * 1.5)
            time.sleep(pause)
            status = self.status(job_id)
        if status.error_code:
            self.delete(job_id, with_retries=False)
            raise Refused(status.error)
        for text in status.notes:
            note(text)


def _request_body(options: SubmitOptions | RetryOptions) -> dict[str, Any]:
    if options.output:
        fix = f"leave out {option_name('output')}, and fetch the results"
        raise Refused(f"Through the API the fleet writes no output; {fix}.")
    return options.model_dump(exclude_unset=True)


def _job_id(batch: dict[str, Any]) -> str:
    return str(batch["id"]).removeprefix("batch_")


def _lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Split at line feeds alone. httpx would also split at Unicode's other separators, which JSON does not escape."""
    rest = b""
    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        yield from lines
