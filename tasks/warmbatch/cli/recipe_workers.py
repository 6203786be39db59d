"""The models of a recipe on this machine, each loaded when it is first needed and then kept."""

import time
from dataclasses import replace

from warmbatch.cli.exits import leave_at_once, on_signal
from warmbatch.cli.generate import generate
from warmbatch.cli.output.terminal import print_message
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.models.resolve import check_worker_extra, warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.fingerprint import run_digest
from warmbatch_worker.config.settings import flag_of
from warmbatch_worker.errors import Refused
from warmbatch_worker.worker import Worker

_FOR_EVERY_MODEL = ("token", "trust_remote_code", "device", "dtype", "threads", "scratch_dir")
_FOR_ONE_MODEL = ("adapter", "inc_weights", "assistant_model")
_FOR_A_LONE_MODEL = ("tensor_parallel", "data_parallel", "pipeline_parallel")  # A process has one group of ranks.


class RecipeWorkers:
    def __init__(self, models: list[StepModel], flags: WorkerOptions) -> None:
        """It finds every model, so that a misspelt one is refused before another loads."""
        generators = sum(model.task == "generate" for model in models)
        if flags.revision:
            raise Refused("A recipe names its own revisions; write `revision` in it instead of --revision.")
        if flags.adapter_names:
            raise Refused("A recipe's rows choose no adapter; give one --adapter PATH, without a name.")
        for name in (*_FOR_ONE_MODEL * (generators > 1), *_FOR_A_LONE_MODEL * (len(models) > 1)):
            if getattr(flags, name) not in ([], getattr(WorkerOptions, name)):
                raise Refused(f"{flag_of(name)} is for one model, and this recipe has several; use `recipe submit`.")
        if models:
            check_worker_extra()
        common = WorkerOptions(**{name: getattr(flags, name) for name in _FOR_EVERY_MODEL})
        own = {m: replace(common if generators and m.task == "embed" else flags, revision=m.revision) for m in models}
        self._found = {model: (own[model].find_models(model.name), own[model].settings(model.task)) for model in models}
        self._workers: dict[StepModel, Worker] = {}

    @property
    def versions(self) -> list[tuple[str, ...]]:
        """All that changes their answers."""
        return [
            (models.main.version, each.dtype, run_digest(each, models), str(each.max_model_len))
            for models, each in self._found.values()
        ]

    def finish(self, store: Store, job: JobRecord, model: StepModel, cache: Store) -> None:
        manifest = records.require(store, keys.manifest(job.id), Manifest)
        if not (found := JobProgress.from_store(store, job.id, manifest)).is_complete:
            worker = self._worker(model, cache)
            print_message(f"{_title(job.terms.labels['step'])}: {manifest.rows:,} rows on {model.name}.")
            worker.restart()
            generate(store, job, manifest, found, worker, None)
        finalize(store, job, time.time())

    def _worker(self, model: StepModel, cache: Store) -> Worker:
        if model not in self._workers:
            print_message(f"Loading {model.name}; a first start also downloads it and compiles the kernels.")
            with on_signal(leave_at_once):
                self._workers[model] = warm_up(*self._found[model], cache)
        return self._workers[model]


def _title(step: str) -> str:
    round, _, number = step.partition(".")
    return f"Round {round}, step {number}" if number else "Texts to compare with"
