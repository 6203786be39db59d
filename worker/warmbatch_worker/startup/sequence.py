"""The start-up sequence: from a model's name to a warm worker, timed phase by phase.

Most imports are late, because on Gaudi the environment must be set before torch is loaded.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from warmbatch_worker.config.capabilities import wants_encoder
from warmbatch_worker.config.fingerprint import pinned_settings
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import check_settings
from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.errors import Refused, WarmbatchError, first_line
from warmbatch_worker.loading.source import Models
from warmbatch_worker.profile import WorkerProfile
from warmbatch_worker.ranks.group import Followers, OnLost, Ranks
from warmbatch_worker.startup.vllm import host_memory, start_vllm
from warmbatch_worker.startup_cache import StartupCache
from warmbatch_worker.worker import Worker

if TYPE_CHECKING:
    from warmbatch_worker.runners.base import ModelRunner


class _Phases(dict[str, float]):
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._announce(name)
        started = time.perf_counter()
        yield
        self[name] = round(self.get(name, 0.0) + time.perf_counter() - started, 3)


def start_worker(
    models: Models, settings: WorkerSettings, cache: StartupCache, on_lost: OnLost, on_phase: Callable[[str], None]
) -> Worker:
    """Call it on the thread that will serve. `on_lost` is for when a rank fails, then or later."""
    phase = _Phases(on_phase)
    check_settings(settings)
    if settings.engine == "vllm":
        wants_encoder(settings, is_encoder=False)  # Refuses rows that ask for embeddings.
        with _explained(models.main.name):
            engine, processor, profile = start_vllm(models, settings, phase)
        profile = replace(
            profile, startup=dict(phase), adapters=_versions(models), settings=pinned_settings(settings, models)
        )
        return Worker(engine, processor, profile, host_memory)

    with phase("libraries"):
        device = open_device(settings)
        from warmbatch_worker.runners.choose import model_runner_for
        from warmbatch_worker.startup.resolve import make_plan

    with phase("checks"):
        plan = make_plan(models, settings, device)

    with phase("libraries"):
        followers = Followers(plan, on_lost) if plan.ranks > 1 else None
        device.prepare_libraries(plan)

    with phase("tokenizer"):
        runner = model_runner_for(plan, device, followers or Ranks())

    if followers:
        with phase("ranks"):
            device.meet(followers.meeting_place)

    with _explained(models.main.name):
        return _warm(runner, cache, phase)


def _warm(runner: "ModelRunner", cache: StartupCache, phase: _Phases) -> Worker:
    from warmbatch_worker.loading.loaders import shared_source
    from warmbatch_worker.runners.base import GenerativeModelRunner
    from warmbatch_worker.startup.quantizer import Quantizer
    from warmbatch_worker.startup.weight_update import RunnerWeightSwapper

    plan, device, agreement = runner.resolved, runner.device, None

    with phase("weights"):
        source = shared_source(plan)
        quantizer = None
        if plan.settings.fp8:
            assert isinstance(runner, GenerativeModelRunner)  # The encoder has refused FP8.
            quantizer = Quantizer(runner)
    variant = plan.variant(quantizer.key if quantizer else None)

    if device.name == "hpu":
        with phase("recipes"):
            device.restore_recipes(cache, plan, variant)

    if quantizer:
        with phase("calibration"):
            quantizer.find_or_measure(cache, source)

    with phase("weights"):
        runner.load(source)
    if quantizer:
        with phase("fp8"):
            quantizer.convert()
    with phase("weights"):
        runner.place()

    with phase("graphs"):
        runner.accelerate()

    with phase("constants"):
        runner.settle_constants()

    with phase("cache"):
        engine, processor = runner.create_engine()

    if quantizer:
        with phase("agreement"):  # First, so that a model that is refused does not take a whole warm-up to say so.
            agreement = quantizer.check(engine)

    with phase("warm_up"):
        runner.warm_up(engine)
        graphs = runner.end_warm_up()
        device.save_recipes()

    description = device.description
    if plan.ranks > 1:
        description += f", {plan.ranks} ranks ({plan.route})"
    profile = WorkerProfile(
        model=plan.models.main.name,
        version=plan.models.main.version,
        engine=plan.engine,
        dtype=plan.dtype,
        device=description,
        startup=dict(phase),
        variant=variant,
        agreement=agreement,
        graphs=graphs,
        dimensions=processor.dimensions,
        has_reasoning=processor.has_reasoning,
        adapters=_versions(plan.models),
        settings=pinned_settings(plan.settings, plan.models),
        context=plan.context,
    )
    return Worker(
        engine, processor, profile, device.memory, runner.padded_share, RunnerWeightSwapper(runner, engine, processor)
    )


def _versions(models: Models) -> dict[str, str]:
    return {name: source.version for name, source in models.row_adapters}


@contextmanager
def _explained(model: str) -> Iterator[None]:
    """`generate()` and the models behind it can fail in more ways than can be checked for."""
    try:
        yield
    except (WarmbatchError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Refused(
            f"{model} does not run with these settings ({cause}); try fewer options, or another model."
        ) from error
