"""`warmbatch.Model`; docs/reference/jobs/python.md is its manual."""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any, Self

from warmbatch.client.client import Address
from warmbatch.client.keywords import input_and_keywords_of, name_and_keywords_of
from warmbatch.jobs.formats.given_rows import Rows
from warmbatch.jobs.options import check_options
from warmbatch.jobs.progress.statistics import Statistics
from warmbatch.local.jobs import LocalJobOptions, run_job
from warmbatch.local.warm_model import WarmModel, start_model
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.notebook.observer import NotebookObserver
from warmbatch.notebook.options import RunOptions, worker_options_of
from warmbatch.notebook.results import as_given
from warmbatch.storage.addresses import store_at
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_keyword, default_spelling, option_name

log = logging.getLogger(__name__)


class Model:
    """A model that is loaded once and stays warm. It lives in a child process, which `close` ends."""

    @name_and_keywords_of(WorkerOptions)
    @default_spelling(as_keyword)
    def __init__(self, name: Address, **options: Any) -> None:
        """Load a model from the Hub, a folder or a bucket. The keywords are a worker's flags."""
        self.name = os.fspath(name)
        self.statistics: Statistics | None = None  # Those of the last call of `run`.
        self._options = worker_options_of(options)
        self._lock = threading.Lock()
        self._folder = Path(tempfile.mkdtemp(prefix="warmbatch-"))
        try:
            self._warm = start_model(self.name, self._options, store_at(str(self._folder / "store")))
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        self._release = weakref.finalize(self, _release, self._warm, self._folder, os.getpid())

    def __repr__(self) -> str:
        return f"<warmbatch.Model {self.name}{'' if self._release.alive else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's memory, and delete the jobs that were given neither a store nor an output."""
        with self._lock:
            self._release()

    @input_and_keywords_of(RunOptions)
    @default_spelling(as_keyword)
    def run(self, input: Address | Rows, **options: Any) -> Any:
        """Answer every row, and return the kind of table that was given, with the answers as further columns."""
        checked = check_options(RunOptions, options)
        if checked.model not in (None, self.name):
            raise Refused(f"This is {self.name}; leave out {option_name('model')}, or load a Model for the other.")
        if checked.adapters and sorted(checked.adapters) != sorted(self._options.adapter_names):
            raise Refused(f"Rows choose among the adapters that Model was given; leave out {option_name('adapters')}.")
        given = as_given(input)
        with self._lock:
            if not self._release.alive:
                raise Refused("The model is closed; make a new Model.")
            scratch = self._folder / ("output.parquet" if checked.is_table else "output.jsonl")
            result = run_job(
                given.source,
                checked.output or str(scratch),
                _job_options(checked, self.name),
                self._options,
                store=checked.store or (None if checked.output else str(self._folder / "store")),
                observer=NotebookObserver(),
                warm_model=self._warm,
                is_scratch=not checked.output,
            )
            (self.statistics,) = result.statistics
            if failed := self.statistics.rows.failed:
                cause = self.statistics.failures[0].message
                log.warning(f"{failed:,} of {self.statistics.rows.total:,} rows failed. One says: {cause}")
            return given.with_results(result, checked, scratch)


def _job_options(options: RunOptions, model: str) -> LocalJobOptions:
    given = {name: getattr(options, name) for name in options.model_fields_set & LocalJobOptions.model_fields.keys()}
    return check_options(LocalJobOptions, given | {"model": model})


def _release(warm: WarmModel, folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked process has a copy of the Model, and must leave the real one alone.
        warm.worker.close()
        shutil.rmtree(folder, ignore_errors=True)
