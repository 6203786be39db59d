"""The local jobs that have written one output with one model, whose rows the next such job reuses."""

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from warmbatch.errors import CorruptRecord, UnknownJob
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import FORMAT, JobRecord, Manifest, ModelPin, read_job
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of

_JOBS_READ = 32
# Reading an earlier row takes far less than a hundredth of computing one, so one job may be that much larger than the
# new one. The others together get half as many rows as it has, so that a rerun's time does not grow with the history.
_LARGEST_RATIO = 100
_FREE_ROWS = 2000  # So many are always read.
_DAY_SECONDS = 86400


class _Entry(Record, frozen=True):
    job_id: str


class _Candidate(NamedTuple):
    job: JobRecord
    rows: int  # Those that have a result.
    pin: ModelPin


class History:
    def __init__(self, store: Store, output: str, model_fingerprint: str, engine: str) -> None:
        """An `engine` that is named passes over the jobs that `auto` ran on another."""
        self.store = store
        self._engine = engine
        name = digest_of([model_fingerprint, output.encode(errors="surrogateescape").hex()])
        self._log = NumberedLog(store, keys.output_log(name), _Entry)

    @property
    def exists(self) -> bool:
        return self._log.has(0)

    def add(self, job: JobRecord) -> None:
        with suppress(CorruptRecord):
            if self._log.tail().last == _Entry(job.id):
                return
        self._log.append(_Entry(job.id))

    def worth_reading(self, rows: int, prompt_spec: PromptSpec | None) -> list[JobRecord]:
        """Return the jobs that a new one with so many rows reuses. They answer alike, and the first is the largest."""
        chosen: list[_Candidate] = []
        room = _FREE_ROWS + rows // 2
        largest = _FREE_ROWS + rows * _LARGEST_RATIO
        for candidate in sorted(self._candidates(), key=lambda each: each.job.prompt_spec != prompt_spec):
            if candidate.rows <= room:
                room -= candidate.rows
                chosen.append(candidate)
            elif candidate.rows <= largest:
                largest = 0
                chosen.append(candidate)
        chosen.sort(key=lambda candidate: -candidate.rows)
        return [candidate.job for candidate in chosen if _by_day(candidate.pin) == _by_day(chosen[0].pin)]

    def _candidates(self) -> list[_Candidate]:
        """Return the latest jobs that may have results, newest first. Earlier releases answered some rows otherwise."""
        store = self.store
        candidates = []
        with suppress(CorruptRecord):  # The new job can do without them.
            for job_id in dict.fromkeys(entry.job_id for _, entry in islice(self._log.newest_first(), _JOBS_READ)):
                with suppress(CorruptRecord, UnknownJob):
                    job = read_job(store, job_id)
                    manifest = records.require(store, keys.manifest(job_id), Manifest)
                    rows = manifest.total_rows
                    if not records.exists(store, keys.end(job_id)):
                        rows = manifest.kept.rows + JobProgress.from_store(store, job_id, manifest).counters.rows
                    pin = read_pin(store, job)
                    if pin and self._engine in ("auto", pin.engine) and read_job(store, job.root_id).format == FORMAT:
                        candidates.append(_Candidate(job, rows, pin))
        return candidates


def _by_day(pin: ModelPin) -> ModelPin:
    """Return the pin with only the day of its time, which is what chat templates print of it."""
    return replace(pin, template_time=pin.template_time // _DAY_SECONDS, context=None)
