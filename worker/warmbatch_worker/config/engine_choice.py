"""Picks the engine, and refuses what it cannot do on the device. That happens before any library is patched."""

import logging
from typing import Any

from warmbatch_worker.architectures import architecture_of, why_not_planned
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.capabilities import DEVICES, FEATURES, Support, wanted_features, wanted_options
from warmbatch_worker.config.settings import Fp8Settings, WorkerSettings, spelled
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to

log = logging.getLogger(__name__)


def wants_encoder(settings: WorkerSettings, is_encoder: bool) -> bool:
    """Return whether the worker is for embeddings. The rows or the engine's option decide, and otherwise the model."""
    rows_want_it = settings.task == "embed"
    if settings.engine == "auto":
        return is_encoder if settings.task == "auto" else rows_want_it
    if settings.task != "auto" and rows_want_it != (settings.engine == "encoder"):
        requested = "embeddings" if rows_want_it else "text"
        engine = option_set_to("engine", settings.engine)
        raise Refused(f"The rows ask for {requested}, which {engine} does not make; leave it out.")
    return settings.engine == "encoder"


def choose_engine(settings: WorkerSettings, models: Models, device: str, config: Any, has_own_code: bool) -> str:
    """Return the engine for a model that generates text: planned or padded."""
    _check_gaudi_options(settings, models, device)
    if settings.ranks > settings.tensor_parallel:
        both = f"{option_name('data_parallel')} and {option_name('pipeline_parallel')}"
        raise Refused(f"{both} are for embedding models; start more workers instead.")
    obstacle = _obstacle_to_planned(settings, models, device, config)
    if settings.engine == "planned" and obstacle:
        raise Refused(f"The planned engine cannot be used: {obstacle}; use {option_set_to('engine', 'padded')}.")
    reason = obstacle or _doubt_about_planned(settings, device, has_own_code)
    engine: str = settings.engine
    if engine == "auto":
        engine = "padded" if reason else "planned"
    _check_features(engine, device, settings, models, obstacle)
    if lacking := _first_lacking_option(engine, device, settings, models):
        name, support = lacking
        able = [each for each in support.engines(device) if each != "encoder"]
        owner = f"the {' or '.join(able)} engine" if able else "another device"
        raise Refused(f"On {device}, {spelled(name)} is for {owner}; leave it out.")
    if settings.engine == "auto" and reason:
        log.info(f"Using the padded engine instead of the planned one: {reason}.")
    return engine


def check_encoder(settings: WorkerSettings, models: Models, device: str, config: Any) -> None:
    """Refuse what the engine for embeddings cannot do."""
    _check_gaudi_options(settings, models, device)
    if lacking := _first_lacking_option("encoder", device, settings, models):
        name, support = lacking
        place = f" on {_device_title(device)}" if support.encoder else ""
        raise Refused(f"The engine for embeddings has no {spelled(name)}{place}; leave that out.")
    for feature in wanted_features(settings, models):
        if device not in FEATURES[feature].encoder:
            raise Refused(f"The engine for embeddings does not support {feature}; leave that out.")
    if getattr(config, "quantization_config", None):
        raise Refused("The engine for embeddings has no 4-bit weights; use the unquantized model.")
    if settings.pipeline_parallel > config.num_hidden_layers:
        raise Refused(
            f"{option_name('pipeline_parallel')} is {settings.pipeline_parallel}, but the model has "
            f"{config.num_hidden_layers} layers; lower it."
        )


def check_vllm(settings: WorkerSettings, models: Models, device: str) -> None:
    """Refuse what the vllm engine cannot do."""
    _check_features("vllm", device, settings, models, obstacle_to_planned=None)
    remedy = f"leave it out, and give vLLM's own options with {option_name('vllm_args')}"
    if lacking := _first_lacking_option("vllm", device, settings, models):
        raise Refused(f"The vllm engine has no {spelled(lacking[0])}; {remedy}.")
    fp8 = settings.fp8
    if fp8 and (not fp8.config or fp8.prompts or fp8.min_agreement != Fp8Settings.min_agreement):
        raise Refused(f"The vllm engine has no calibration; {remedy}.")


def _obstacle_to_planned(settings: WorkerSettings, models: Models, device: str, config: Any) -> str | None:
    """Return why the planned engine cannot run this model with these options, or None if it can."""
    if lacking := _first_lacking_option("planned", device, settings, models):
        name, support = lacking
        place = f"on {_device_title(device)} " if support.planned else ""
        return f"{place}it has no {spelled(name)}"
    if reason := why_not_planned(config):
        return reason
    if architecture_of(config).is_mixture and (way := _unsupported_way_to_run_experts(settings, device, config)):
        return f"it does not run a mixture of experts {way}"
    return None


def _unsupported_way_to_run_experts(settings: WorkerSettings, device: str, config: Any) -> str | None:
    if device == "hpu" or settings.static_shapes:
        return "in static shapes"
    if settings.ranks > 1 and not settings.enable_expert_parallel:
        return f"across ranks without {option_name('enable_expert_parallel')}"
    if settings.fp8 or getattr(config, "quantization_config", None):
        return "quantized"
    if settings.loading.disk_offload:
        return "from disk"
    return None


def _doubt_about_planned(settings: WorkerSettings, device: str, has_own_code: bool) -> str | None:
    """Return why the planned engine is used here only if it is asked for, or None if it is the default."""
    if device == "hpu":
        return "it has not run on a Gaudi card"
    if settings.fp8 and not settings.static_shapes:
        return f"FP8 takes it only with {option_set_to('engine', 'planned')}"
    if has_own_code:
        return "the model runs its own code"
    return None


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


def _check_gaudi_options(settings: WorkerSettings, models: Models, device: str) -> None:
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
