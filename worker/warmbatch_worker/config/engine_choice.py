"""Picks the engine, and refuses what it cannot do on the device. That happens before any library is patched."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warmbatch_worker.architectures.table import architecture_of, planned_support, why_not_planned
from warmbatch_worker.checkpoints.outline import read_outline
from warmbatch_worker.checkpoints.quantized.description import is_for_fp8_products, is_gptq
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.capabilities import DEVICES, FEATURES, Support, wanted_features, wanted_options
from warmbatch_worker.config.settings import (
    ENCODER_TASKS,
    EngineName,
    Fp8Settings,
    WorkerSettings,
    given_options,
    spelled,
)
from warmbatch_worker.errors import Refused, UnsuitableEngine
from warmbatch_worker.options import option_name, option_set_to

log = logging.getLogger(__name__)

_OWN_CODE = "the model runs its own code"
_WITHOUT_STATIC_SHAPES = ("no_static_shapes", "penalty_alpha", "assistant_model")


def wants_encoder(settings: WorkerSettings, is_encoder: bool) -> bool:
    """Return whether the worker runs the encoder engine. The rows or the engine's option decide, or else the model."""
    rows_want_it = settings.task in ENCODER_TASKS
    if settings.engine == "auto":
        return is_encoder if settings.task == "auto" else rows_want_it
    if settings.task != "auto" and rows_want_it != (settings.engine == "encoder"):
        requested = ENCODER_TASKS.get(settings.task, "text")
        engine = option_set_to("engine", settings.engine)
        raise Refused(f"The rows ask for {requested}, which {engine} does not make; leave it out.")
    return settings.engine == "encoder"


def is_for_embeddings(models: Models, settings: WorkerSettings) -> bool:
    """Return whether the worker will run the encoder engine. This loads no torch."""
    outline = read_outline(models.main)
    return outline is not None and wants_encoder(settings, outline.is_encoder)


def check_one_copy(settings: WorkerSettings) -> None:
    """Refuse the layouts that only a worker for embeddings has."""
    if settings.pipeline_parallel > 1:
        raise Refused(
            f"{option_name('pipeline_parallel')} is for embedding models; use {option_name('tensor_parallel')}."
        )
    if settings.copies > 1:
        raise Refused(
            "Only `run` and `recipe run` start several copies of a model that generates; leave out "
            f"{option_name('data_parallel')}, and on a fleet start a worker for each card."
        )


def choose_engine(
    settings: WorkerSettings,
    models: Models,
    device: str,
    config: Any,
    has_own_code: bool,
    run_trial: Callable[[], str | None],
) -> str:
    """Return the engine for a model that generates text: planned or padded.

    `run_trial` returns why the planned engine must not run a model of an unlisted type. It is called only if that
    engine would otherwise be taken.
    """
    check_gaudi_options(settings, models, device)
    check_one_copy(settings)
    objection = None
    if not planned_support(config).is_listed:
        if has_own_code:
            objection = _OWN_CODE
        elif _is_planned_if_it_passes(settings, models, device, config):
            objection = run_trial()
    engine = settings.engine
    reason = None
    if engine == "auto":
        engine, reason = default_engine(settings, models, device, config, has_own_code, objection)
    check_engine(engine, settings, models, device, config, objection)
    if objection and device == "hpu" and not has_own_code:  # The card has been opened in the planned engine's mode.
        check_engine("planned", settings, models, device, config, objection)
    if reason:
        other = "planned" if engine == "padded" else "padded"
        log.info(f"Using the {engine} engine instead of the {other} one: {reason}.")
    return engine


def _is_planned_if_it_passes(settings: WorkerSettings, models: Models, device: str, config: Any) -> bool:
    if settings.engine == "auto":
        return default_engine(settings, models, device, config, has_own_code=False)[0] == "planned"
    return settings.engine == "planned" and not _obstacle_to_planned(settings, models, device, config)


def default_engine(
    settings: WorkerSettings, models: Models, device: str, config: Any, has_own_code: bool, objection: str | None = None
) -> tuple[EngineName, str | None]:
    """Return the engine that `auto` takes where nothing was measured, and the reason if it is worth telling.

    `objection` is why an unlisted model has failed its trial. Until that has run, it is taken to pass.
    """
    not_planned = _obstacle_to_planned(settings, models, device, config) or objection
    if device == "hpu":
        return _default_on_gaudi(settings, models, config, has_own_code, not_planned)
    reason = not_planned or _doubt_about_planned(settings, device, has_own_code)
    return "padded" if reason else "planned", reason


def with_gaudi_default(settings: WorkerSettings, models: Models) -> WorkerSettings:
    """Return the settings with the engine that `auto` would take on Gaudi, which decides the card's mode.

    It needs no torch. Whatever is wrong with the model or the options is left for `choose_engine` to refuse.
    """
    if settings.engine != "auto" or (outline := read_outline(models.main)) is None:
        return settings
    if wants_encoder(settings, outline.is_encoder):
        return replace(settings, engine="encoder")
    try:
        engine, _ = default_engine(settings, models, "hpu", outline, outline.runs_own_code)
    except Refused:
        return settings
    return replace(settings, engine=engine)


def check_engine(
    engine: str, settings: WorkerSettings, models: Models, device: str, config: Any, objection: str | None = None
) -> None:
    """Refuse the planned or the padded engine if it cannot run the model with these options on the device."""
    obstacle = _obstacle_to_planned(settings, models, device, config) or objection
    if engine == "planned" and obstacle:
        raise UnsuitableEngine(
            f"The planned engine cannot be used: {obstacle}; use {option_set_to('engine', 'padded')}."
        )
    if (engine, device) == ("padded", "hpu") and _has_experts_without_fp8(settings, config):
        remedy = f"use {option_set_to('engine', 'planned')}"
        if obstacle:
            remedy = f"leave out FP8, as the planned engine cannot be used either: {obstacle}"
        raise Refused(f"optimum-habana has no FP8 for the experts of {config.model_type} models; {remedy}.")
    check_options(engine, settings, models, device, obstacle)


def check_options(
    engine: str, settings: WorkerSettings, models: Models, device: str, obstacle_to_planned: str | None = None
) -> None:
    """Refuse the options that the planned or the padded engine cannot honour on the device, whatever the model."""
    _check_features(engine, device, settings, models, obstacle_to_planned)
    if lacking := _first_lacking_option(engine, device, settings, models):
        name, support = lacking
        able = [each for each in support.engines(device) if each != "encoder"]
        devices = [each for each in DEVICES if support.engines(each)]
        owner = f"the {' or '.join(able)} engine" if able else " or ".join(devices)
        raise Refused(f"On {device}, {spelled(name)} is for {owner}; leave it out.")


def why_only_by_name(engine: str, device: str, config: Any, has_own_code: bool) -> str | None:
    """Return why `auto` must not take an engine for this model, however fast it is, or None if it may."""
    if engine == "planned":
        return _OWN_CODE if has_own_code else None
    if device != "hpu":
        return None
    if has_own_code:
        return _OWN_CODE
    if not architecture_of(config).gaudi.static_shapes:
        return f"optimum-habana has no static shapes for {config.model_type} models"
    if architecture_of(config).gaudi.decodes_wrongly:
        return f"optimum-habana gives wrong tokens for {config.model_type} models"
    if getattr(config, "use_sliding_window", False):
        return "optimum-habana ignores the model's sliding window"
    return None


def check_encoder(settings: WorkerSettings, models: Models, device: str, config: Any) -> None:
    """Refuse what the engine for embeddings cannot do."""
    check_gaudi_options(settings, models, device)
    if lacking := _first_lacking_option("encoder", device, settings, models):
        name, support = lacking
        place = f" on {_device_title(device)}" if support.encoder else ""
        raise Refused(f"The engine for embeddings has no {spelled(name)}{place}; leave that out.")
    for feature in wanted_features(settings, models):
        if device not in FEATURES[feature].encoder:
            raise Refused(f"The engine for embeddings does not support {feature}; leave that out.")
    if getattr(config, "quantization_config", None):
        raise Refused("The engine for embeddings reads no quantized checkpoint; use the unquantized model.")


def check_vllm(settings: WorkerSettings, models: Models, device: str) -> None:
    """Refuse what the vllm engine cannot do."""
    check_one_copy(settings)
    _check_features("vllm", device, settings, models, obstacle_to_planned=None)
    remedy = f"leave it out, and give vLLM's own options with {option_name('vllm_args')}"
    if lacking := _first_lacking_option("vllm", device, settings, models):
        name, support = lacking
        place = f" on {_device_title(device)}" if support.vllm else ""
        raise Refused(f"The vllm engine has no {spelled(name)}{place}; {remedy}.")
    if models.draft and device == "hpu":
        raise Refused(f"vllm-gaudi runs no draft model; use {option_set_to('speculate', 'ngram')}.")
    fp8 = settings.fp8
    if fp8 and (not fp8.config or fp8.prompts or fp8.min_agreement != Fp8Settings.min_agreement):
        raise Refused(f"The vllm engine has no calibration; {remedy}.")


def _obstacle_to_planned(settings: WorkerSettings, models: Models, device: str, config: Any) -> str | None:
    """Return why the planned engine cannot run this model with these options, or None if it can."""
    if lacking := _first_lacking_option("planned", device, settings, models):
        name, support = lacking
        place = f"on {_device_title(device)} " if support.planned else ""
        return f"{place}it has no {spelled(name)}"
    planned = planned_support(config)
    if planned.is_listed and (reason := why_not_planned(config)):
        return reason
    if not planned.is_listed and settings.ranks > 1:
        return f"it runs {config.model_type} models only on one rank"
    if planned.keeps_experts and (device == "hpu" or settings.static_shapes):
        return f"it has no static shapes for the experts of {config.model_type} models"
    if planned.keeps_experts and settings.int8:
        return f"it has no int8 for the experts of {config.model_type} models"
    if planned.mixture_of_experts and (way := _obstacle_to_experts(settings, models, device, config)):
        return f"it does not run a mixture of experts {way}"
    return None


def _obstacle_to_experts(settings: WorkerSettings, models: Models, device: str, config: Any) -> str | None:
    if settings.ranks > 1 and not settings.enable_expert_parallel:
        return f"across ranks without {option_name('enable_expert_parallel')}"
    if is_gptq(config) or models.inc_weights:
        return "with GPTQ's or Neural Compressor's 4-bit weights"
    if settings.fp8 and not (device == "hpu" or settings.static_shapes):
        return f"in FP8 without {option_name('static_shapes')}"
    if settings.loading.disk_offload:
        return "from disk"
    return None


def _doubt_about_planned(settings: WorkerSettings, device: str, has_own_code: bool) -> str | None:
    """Return why the planned engine is not the default on a CPU or CUDA, although it could run the model."""
    if settings.fp8 and device == "cpu" and not settings.static_shapes:
        return f"FP8 takes it only with {option_set_to('engine', 'planned')}"
    return _OWN_CODE if has_own_code else None


def _default_on_gaudi(
    settings: WorkerSettings, models: Models, config: Any, has_own_code: bool, obstacle_to_planned: str | None
) -> tuple[EngineName, str]:
    """Return an engine that has static shapes, unless an option asks to go without them."""
    given = given_options(*settings.groups)
    if name := next((name for name in _WITHOUT_STATIC_SHAPES if name in given), None):
        return "padded", f"only it has {spelled(name)}"
    not_padded = why_only_by_name("padded", "hpu", config, has_own_code)
    not_planned = obstacle_to_planned or why_only_by_name("planned", "hpu", config, has_own_code)
    if not_padded and not_planned:
        ways = [option_set_to("engine", "vllm"), f"{option_set_to('engine', 'padded')} to accept that"]
        if not obstacle_to_planned:
            ways.insert(0, f"{option_set_to('engine', 'planned')} if the model's code is like transformers' own")
        raise Refused(
            f"On Gaudi, no engine runs {models.main.name} in static shapes (padded: {not_padded}; planned: "
            f"{not_planned}). Without them the card compiles for every token, which is very slow. "
            f"Use another model, or {', or '.join(ways)}."
        )
    if not_padded:
        return "planned", not_padded
    if (outline := read_outline(models.main)) and outline.takes_images and not not_planned:
        return "planned", "only it takes images"
    if settings.streams_weights and not not_planned:
        return "planned", "only it reads layers from disk"
    if is_for_fp8_products(config) and settings.loading.load_format != "expanded" and not not_planned:
        return "planned", "only it keeps a checkpoint in FP8"
    if _has_experts_without_fp8(settings, config) and not not_planned:
        return "planned", f"only it has FP8 for the experts of {config.model_type} models"
    lacking = [feature for feature in wanted_features(settings, models) if "hpu" not in FEATURES[feature].padded]
    if lacking and not not_planned:
        return "planned", f"only it supports {lacking[0]}"
    return "padded", f"optimum-habana has static shapes for {config.model_type} models"


def _has_experts_without_fp8(settings: WorkerSettings, config: Any) -> bool:
    """Return whether FP8 would fail in optimum-habana. The operator's own lists may keep the experts out of it."""
    fp8 = settings.fp8
    if fp8 is None or "blocklist" in fp8.config or "allowlist" in fp8.config:
        return False
    return architecture_of(config).gaudi.experts_without_fp8


def _check_features(
    engine: str, device: str, settings: WorkerSettings, models: Models, obstacle_to_planned: str | None
) -> None:
    for feature in wanted_features(settings, models):
        able = FEATURES[feature].engines(device)
        if engine in able:
            continue
        aside = ""
        if obstacle_to_planned and "planned" in able:
            able.remove("planned")
            aside = f" (the planned engine cannot be used: {obstacle_to_planned})"
        remedy = "use " + " or ".join([option_set_to("engine", able[0]), *able[1:]]) if able else "leave it out"
        raise Refused(f"On {device}, the {engine} engine does not support {feature}{aside}; {remedy}.")


def check_gaudi_options(settings: WorkerSettings, models: Models, device: str) -> None:
    """Refuse the options that only Gaudi has, on another device."""
    for name, support in sorted(wanted_options(settings, models).items()):
        devices = [each for each in DEVICES if support.engines(each)]
        if devices == ["hpu"] and device != "hpu":
            raise Refused(f"{spelled(name)} is for Gaudi, and the device is {device}; leave it out.")


def _first_lacking_option(
    engine: str, device: str, settings: WorkerSettings, models: Models
) -> tuple[str, Support] | None:
    for name, support in wanted_options(settings, models).items():
        if device not in support.devices(engine):
            return name, support
    return None


def _device_title(device: str) -> str:
    return "Gaudi" if device == "hpu" else device
