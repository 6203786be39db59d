"""The rows on which engines are compared, and the worker that is to answer them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.formats.base import Input
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.records import StoredOptions, TokenLimits, write_job
from warmbatch.local.job_runner import LocalJob
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.notes import collecting_notes
from warmbatch.storage.addresses import store_at
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import check_one_copy
from warmbatch_worker.config.settings import ENCODER_TASKS, WorkerSettings
from warmbatch_worker.scratch import fresh_folder

SAMPLE_ROWS = 1000  # Without a limit, so many are taken. They fill a batch several times over.


@dataclass(frozen=True)
class Sample:
    source: Input
    rows: int
    models: Models
    settings: WorkerSettings

    def new_job(self) -> LocalJob:
        """Store the rows as a job in a scratch store of its own, so that no trial resumes another."""
        store = store_at(str(fresh_folder(self.settings.scratch_dir)))
        source = self.source
        record = new_job(
            now=time.time(),
            input_name=source.name,
            model=source.model,
            model_version=self.models.main.version,
            limits=TokenLimits(source.options.max_tokens, self.settings.max_model_len),
            options=StoredOptions(adapters=list(self.models.adapter_names)),
            prompt_spec=source.prompt_spec,
            endpoint=source.endpoint,
        )
        write_job(store, record)
        return LocalJob(store, record, shard_input(store, record, source), self.models)


@contextmanager
def open_sample(address: str, model: str, options: InputOptions, worker_options: WorkerOptions) -> Iterator[Sample]:
    """Read the input as `run` would, and refuse it or the options before any engine starts."""
    check_worker_extra()
    defaults = {"limit": options.limit or SAMPLE_ROWS, "adapters": worker_options.adapter_names}
    options = options.model_copy(update=defaults)
    format_for_options(options).check_options(options)
    with collecting_notes(), open_input(address, options, model) as source:
        settings = worker_options.settings(source.task)
        rows = sum(1 for _ in source.rows(seed=0))
        if source.task not in ENCODER_TASKS:
            check_one_copy(settings)
        yield Sample(source, rows, worker_options.find_models(source.model), settings)
