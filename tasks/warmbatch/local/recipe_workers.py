"""The models of a recipe on this machine, each loaded when it is first needed and then kept."""

import logging
from dataclasses import replace

from warmbatch.jobs.records import JobRecord, Manifest, ModelPin
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.local.job_runner import LocalJob, LocalJobRunner
from warmbatch.local.observer import Observer
from warmbatch.local.shared_engine import with_shared_engine
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.recipes.state.records import Run
from warmbatch.recipes.state.step_jobs import StepModel, models_of
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch.wording import row_count
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.fingerprint import run_digest
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.gaudi.environment import set_environment
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_key, option_name, spelling
from warmbatch_worker.startup.candidates import TEXT_ENGINES
from warmbatch_worker.startup.device_identity import likely_device

log = logging.getLogger(__name__)

_FOR_EVERY_MODEL = ("token", "trust_remote_code", "device", "dtype", "threads", "scratch_dir")
_FOR_ONE_GENERATOR = ("adapter", "inc_weights", "assistant_model")
_FOR_A_LONE_MODEL = ("tensor_parallel", "data_parallel", "pipeline_parallel")  # A process has one group of ranks.


class RecipeWorkers:
    def __init__(self, options: WorkerOptions, cache: Store, observer: Observer) -> None:
        self._options = options
        self._cache = cache
        self._observer = observer
        self._models: dict[StepModel, Models] = {}
        self._settings: dict[StepModel, WorkerSettings] = {}
        self._runners: dict[StepModel, LocalJobRunner] = {}

    def find_models(self, wanted: list[StepModel]) -> list[tuple[str, ...]]:
        """Find them all, so that a misspelt one is refused before another loads.

        Return all that changes each one's answers. It is part of the run's fingerprint, so its value must not change.
        """
        generators = sum(model.task == "generate" for model in wanted)
        self._check_options(len(wanted), generators)
        if wanted:
            check_worker_extra()
        common = WorkerOptions(**{name: getattr(self._options, name) for name in _FOR_EVERY_MODEL})
        versions: dict[StepModel, tuple[str, ...]] = {}
        for model in wanted:
            options = replace(
                common if generators and model.task != "generate" else self._options, revision=model.revision
            )
            if len(wanted) > 1:  # An encoder would otherwise start ranks on every card.
                options = replace(options, data_parallel=1)
            with spelling(as_key, only={"revision"}):
                models = self._models[model] = options.find_models(model.name)
            settings = self._settings[model] = options.settings(model.task)
            versions[model] = (
                models.main.version,
                settings.dtype,
                run_digest(settings, models),
                str(settings.max_model_len),
            )
        return list(versions.values())

    def check_engine(self, store: Store, run: Run) -> None:
        """Refuse an engine that is named, if the run began with another, which `auto` stood for."""
        named = self._options.engine
        for model in models_of(store, run):
            if named in TEXT_ENGINES and model.pin.engine in TEXT_ENGINES and model.pin.engine != named:
                raise Refused(
                    f"Run {run.id} began with the {model.pin.engine} engine; leave out {option_name('engine')}, or "
                    f"start afresh in another {option_name('store')}."
                )

    def run(self, store: Store, run: Run, record: JobRecord, model: StepModel) -> None:
        """Run and finalize a job that the recipe is waiting for."""
        if not self._runners:
            self._make_runners([read_pin(store, record), *(each.pin for each in models_of(store, run))])
        manifest = records.require(store, keys.manifest(record.id), Manifest)
        job = LocalJob(store=store, record=record, manifest=manifest, models=self._models[model])
        progress = job.read_progress()
        if not progress.is_complete:
            log.info(f"{_title(record.options.labels['step'])}: {row_count(manifest.rows)} on {model.name}.")
        self._runners[model].run(job, progress)
        job.finalize()

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _make_runners(self, pins: list[ModelPin | None]) -> None:
        """On Gaudi the models must agree on an engine and a mode, before the first of them loads torch."""
        settings = self._settings
        generators = [model for model in settings if model.task == "generate"]
        if generators and len(settings) > 1 and likely_device(settings[generators[0]]) == "hpu":
            pin = next((pin for pin in pins if pin and pin.engine != "encoder"), None)
            shared = with_shared_engine(
                [self._models[model] for model in generators], settings[generators[0]], self._cache, pin
            )
            set_environment(shared)
            settings = settings | dict.fromkeys(generators, shared)
        self._runners = {model: LocalJobRunner(each, self._cache, self._observer) for model, each in settings.items()}

    def _check_options(self, models: int, generators: int) -> None:
        options = self._options
        if options.revision:
            raise Refused(
                f"A recipe names its own revisions; write `revision` in it instead of {option_name('revision')}."
            )
        if options.adapter_names:
            raise Refused(f"A recipe's rows choose no adapter; give {option_name('adapter')} one path, without a name.")
        ambiguous: list[str] = []
        if generators > 1:
            ambiguous += _FOR_ONE_GENERATOR
        if models > 1:
            ambiguous += _FOR_A_LONE_MODEL
        for name in ambiguous:
            if getattr(options, name) not in ([], None, 1):
                raise Refused(
                    f"{option_name(name)} is for one model, and this recipe has several; use `recipe submit`."
                )


def _title(step: str) -> str:
    round, _, number = step.partition(".")
    return f"Round {round}, step {number}" if number else "Texts to compare with"
