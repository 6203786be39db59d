"""The start-up sequence: from a model's name to a warm worker, timed phase by phase.

Most imports are late, because on Gaudi the environment must be set before torch is loaded.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import wants_encoder, with_gaudi_default
from warmbatch_worker.config.fingerprint import pinned_settings, variant_of
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import check_settings
from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.errors import NotFinite, Refused, WarmbatchError, WrongAnswers, first_line
from warmbatch_worker.options import option_set_to
from warmbatch_worker.profile import WorkerProfile
from warmbatch_worker.ranks.group import Followers, OnLost, Ranks
from warmbatch_worker.startup.copies import on_every_card
from warmbatch_worker.startup.kernels import compiling_kernels
from warmbatch_worker.startup.vllm import host_memory, start_vllm
from warmbatch_worker.startup_cache import StartupCache
from warmbatch_worker.worker import Worker

if TYPE_CHECKING:
    from warmbatch_worker.runners.base import ModelRunner
    from warmbatch_worker.startup.quantizers.base import Quantizer

log = logging.getLogger(__name__)


class _PhaseTimer:
    """Announces each phase, and adds up the seconds that are spent in it."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._announce(name)
        started = time.perf_counter()
        yield
        self.seconds[name] = round(self.seconds.get(name, 0.0) + time.perf_counter() - started, 3)


def start_worker(
    models: Models,
    settings: WorkerSettings,
    cache: StartupCache,
    on_lost: OnLost,
    on_phase: Callable[[str], None],
    always_check: bool = False,
) -> Worker:
    """Return a warm worker. Call it on the thread that will serve. `on_lost` is called whenever a rank fails.

    A worker on a card must pass its self-check, or this raises `WrongAnswers`. With `always_check`, or a tolerance
    in the settings, so must one on a CPU.
    """
    phase = _PhaseTimer(on_phase)
    check_settings(settings)
    if settings.engine == "vllm":
        wants_encoder(settings, is_encoder=False)  # It refuses rows that ask for embeddings.
        with _explained(models.main.name):
            engine, processor, profile = start_vllm(models, settings, phase)
        profile = replace(
            profile,
            startup=dict(phase.seconds),
            adapters=_adapter_versions(models),
            settings=pinned_settings(settings, models),
        )
        return Worker(engine, processor, profile, host_memory)
    with compiling_kernels(settings) as wait_for_kernels:
        runner = _create_runner(models, settings, on_lost, phase)
        if runner.resolved.engine == "planned" and not runner.resolved.keeps_layers:
            with phase("libraries"):
                wait_for_kernels()

    from warmbatch_worker.startup.resolve import suits_vllm

    device = runner.device.name
    is_checked = always_check or device != "cpu" or settings.self_check_tolerance is not None
    with (
        _explained(models.main.name, offers_vllm=lambda: suits_vllm(models, settings, device)),
        ExitStack() as until_warm,
    ):
        return _load_and_warm_up(runner, cache, phase, until_warm, is_checked)


def _create_runner(models: Models, settings: WorkerSettings, on_lost: OnLost, phase: _PhaseTimer) -> "ModelRunner":
    with phase("libraries"):
        settings = on_every_card(models, settings)
        device = open_device(with_gaudi_default(settings, models))
        from warmbatch_worker.runners.choose import model_runner_for
        from warmbatch_worker.startup.resolve import resolve_config

    with phase("checks"):
        resolved = resolve_config(models, settings, device)

    with phase("libraries"):
        followers = Followers(resolved, on_lost) if resolved.ranks > 1 else None
        device.prepare_libraries(resolved)

    with phase("tokenizer"):
        runner = model_runner_for(resolved, device, followers or Ranks())

    if followers:
        with phase("ranks"):
            device.meet(followers.meeting_place)
    return runner


def _load_and_warm_up(
    runner: "ModelRunner", cache: StartupCache, phase: _PhaseTimer, until_warm: ExitStack, is_checked: bool
) -> Worker:
    from warmbatch_worker.devices.monitor import DeviceMonitor
    from warmbatch_worker.loading.images import load_vision
    from warmbatch_worker.loading.loaders import shared_source
    from warmbatch_worker.runners.base import GenerativeModelRunner
    from warmbatch_worker.startup.quantizers.fp8 import Fp8Quantizer
    from warmbatch_worker.startup.self_check import SelfChecker
    from warmbatch_worker.startup.weight_update import RunnerWeightSwapper

    resolved = runner.resolved
    device = runner.device

    with phase("weights"):
        source = shared_source(resolved)
        quantizer = _quantizer_for(runner)
    variant = variant_of(resolved, quantizer.variant_key if quantizer else None)

    if device.name == "hpu":
        with phase("recipes"):
            until_warm.enter_context(device.keep_recipes(cache, resolved, variant))

    if quantizer:
        with phase("calibration"):
            quantizer.find_or_measure(cache, source)
        variant = variant_of(resolved, quantizer.variant_key, has_cache_scales=quantizer.has_cache_scales)

    with phase("weights"):
        runner.load(source)
    if isinstance(quantizer, Fp8Quantizer):  # The CPU's back end rounds to int8 as it packs the weights.
        with phase("fp8"):
            quantizer.convert()
    with phase("weights"):
        runner.place()
        if isinstance(runner, GenerativeModelRunner):
            runner.use_vision(load_vision(resolved))
            if is_checked:
                runner.keep_plain_model()

    with phase("graphs"):
        runner.accelerate()

    with phase("constants"):
        runner.settle_constants()

    with phase("cache"):
        engine, processor = runner.create_engine()

    # It comes early, so that a refusal does not wait for a whole warm-up. On CUDA the self-check must come before it,
    # or FP8 would be blamed for a kernel that the worker can do without.
    agreement = None
    if quantizer and device.name != "cuda":
        with phase("agreement"):
            agreement = quantizer.check(engine)

    while True:
        try:
            with phase("warm_up"):
                runner.warm_up(engine)
                graphs = runner.end_warm_up()
            monitor = DeviceMonitor(device)
            checker = SelfChecker(runner, engine, processor, monitor)
            self_check = None
            if is_checked:
                with phase("self_check"):
                    self_check = checker.run()
            break
        except (NotFinite, WrongAnswers) as error:
            if (how := runner.fall_back(engine)) is None:
                raise
            log.warning(f"{_failure(error)}. The worker tries again {how}.")

    if quantizer and agreement is None:
        with phase("agreement"):
            agreement = quantizer.check(engine)
            engine.reset()

    description = device.description
    if resolved.ranks > 1:
        description += f", {resolved.ranks} ranks ({resolved.loader})"
    profile = WorkerProfile(
        model=resolved.models.main.name,
        version=resolved.models.main.version,
        engine=resolved.engine,
        dtype=resolved.dtype,
        device=description,
        startup=dict(phase.seconds),
        variant=variant,
        agreement=agreement,
        graphs=graphs,
        dimensions=processor.dimensions,
        labels=resolved.labels,
        has_reasoning=processor.has_reasoning,
        adapters=_adapter_versions(resolved.models),
        settings=pinned_settings(resolved.settings, resolved.models),
        context=resolved.context,
        self_check=self_check,
        device_counts=monitor.counts(),
    )
    return Worker(
        engine,
        processor,
        profile,
        memory=device.memory,
        padded_share=runner.padded_share,
        swapper=RunnerWeightSwapper(runner, engine, processor, checker.run if checker.may_run_again else None),
        device_counts=monitor.counts,
    )


def _quantizer_for(runner: "ModelRunner") -> "Quantizer | None":
    from warmbatch_worker.runners.base import GenerativeModelRunner
    from warmbatch_worker.startup.quantizers.fp8 import Fp8Quantizer
    from warmbatch_worker.startup.quantizers.int8 import Int8Quantizer

    settings = runner.resolved.settings
    if not settings.quantize:
        return None
    assert isinstance(runner, GenerativeModelRunner)  # The encoder has refused both.
    return Int8Quantizer(runner, settings.int8) if settings.int8 else Fp8Quantizer(runner)


def _failure(error: NotFinite | WrongAnswers) -> str:
    if isinstance(error, WrongAnswers) and error.check and error.check.tolerance:
        check = error.check
        return f"The self-check found a difference of {check.difference:.3g}, where {check.tolerance:.3g} is allowed"
    return "The model computed NaN or infinity"


def _adapter_versions(models: Models) -> dict[str, str]:
    return {name: source.version for name, source in models.row_adapters}


@contextmanager
def _explained(model: str, offers_vllm: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Turn a library's error into a refusal, since a model can fail in more ways than can be checked for."""
    try:
        yield
    except (WarmbatchError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        remedy = "try fewer options, or another model"
        if offers_vllm():
            remedy += f", or {option_set_to('engine', 'vllm')}"
        raise Refused(f"{model} does not run with these settings ({cause}); {remedy}.") from error
