"""Through `warmbatch serve`, with only its address and a team's key."""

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
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.jobs.create.given_rows import Rows, RowsFile
from warmbatch.jobs.formats.registry import format_for_options, format_in_statistics
from warmbatch.jobs.options import Options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.results.objects import Result
from warmbatch.notes import note
from warmbatch.storage.files.base import File
from warmbatch_worker.errors import Refused, WarmbatchError

_PART_BYTES = 16 * 2**20


class RemoteBackend:
    board = None

    def __init__(self, url: str, key: str | None) -> None:
        self._server = ApiConnection(url, key)
        self._call = self._server.call

    def submit(self, input: str | Rows, options: SubmitOptions) -> str:
        wishes, source = _wishes(options), input if isinstance(input, str) else RowsFile(input)
        job_format = format_for_options(options)
        job_format.check_options(options)
        files = job_format.input_files(source)
        with ExitStack() as cleaning:
            ids = [self._upload(path or PurePath(str(file)).name, file, cleaning) for path, file in files]
            job_id = _job_id(self._call("POST", "/jobs", json={"input_file_ids": ids, "options": wishes}))
        self._await_check(job_id)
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
        return _job_id(self._call("POST", f"/batches/{job_id}/retry", json=_wishes(options)))

    def delete(self, job_id: str, with_retries: bool) -> None:
        self._call("DELETE", f"/batches/{job_id}", params={"with_retries": with_retries})

    def _upload(self, name: str, file: File, cleaning: ExitStack) -> str:
        """In parts, so that a broken connection costs one of them."""
        with file.open() as stream:
            size, parts = os.fstat(stream.fileno()).st_size, []
            wish = {"bytes": size, "filename": name, "mime_type": "application/octet-stream", "purpose": "batch"}
            upload = f"/uploads/{self._call('POST', '/uploads', json=wish)['id']}"
            stream.seek(0)
            while block := stream.read(max(_PART_BYTES, size // 9000)):
                parts.append(self._call("POST", f"{upload}/parts", files={"data": block})["id"])
        file_id: str = self._call("POST", f"{upload}/complete", json={"part_ids": parts})["file"]["id"]
        cleaning.callback(self._discard, file_id)
        return file_id

    def _discard(self, file_id: str) -> None:
        """Its content stays for as long as the job needs it."""
        with suppress(WarmbatchError):
            self._call("DELETE", f"/files/{file_id}")

    def _await_check(self, job_id: str) -> None:
        """So that a wrong input is refused, as it is without the API. With no controller, nobody is checking it."""
        pause = 0.05
        while not (status := self.status(job_id)).is_final and not status.rows.total and not status.waiting_for:
            time.sleep(pause := min(2.0, pause * 1.5))
        if status.error_code:
            self.delete(job_id, with_retries=False)
            raise Refused(status.error)
        for text in status.notes:
            note(text)


def _wishes(options: Options) -> dict[str, Any]:
    if getattr(options, "output", None):
        raise Refused("Through the API the fleet writes no output; leave it out, and fetch the results.")
    return options.model_dump(exclude_unset=True)


def _job_id(batch: dict[str, Any]) -> str:
    return str(batch["id"]).removeprefix("batch_")


def _lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx's own would also break at the other line separators of Unicode, which JSON leaves as they are."""
    rest = b""
    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        yield from lines
