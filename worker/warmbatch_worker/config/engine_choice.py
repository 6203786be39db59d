"""Picks the engine, before any library is patched."""

import logging
from typing import Any

from warmbatch_worker.architectures import architecture_of, why_not_planned
from warmbatch_worker.config.capabilities import check_features, wanted_features
from warmbatch_worker.config.settings import WorkerSettings, flag_of
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import Models

log = logging.getLogger(__name__)

_FOR_BOTH_ENGINES = {"--hpu-mode", "--no-const-serialization", "--verbose-workers"}


def check_encoder(settings: WorkerSettings, device: str, config: Any, models: Models) -> None:
    _check_gaudi_flags(settings, device)
    others = {
        **{flag: flag not in _FOR_BOTH_ENGINES for flag in settings.decoding.given() | settings.gaudi.given()},
        **dict.fromkeys(settings.loading.given(), True),
        "--no-static-shapes on Gaudi": device == "hpu" and settings.static_shapes is False,
        "--tensor-parallel": settings.tensor_parallel > 1,
        "--kv-cache-memory-bytes": settings.kv_cache_memory_bytes,
        "--gpu-memory-utilization": settings.gpu_memory_utilization,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--speculate": settings.speculate,
        "new weights without a restart": settings.takes_new_weights,
        "FP8": settings.fp8,
        "adapters": models.adapter or models.row_adapters,
        "4-bit weights": models.inc_weights or getattr(config, "quantization_config", None),
    }
    if other := next((name for name, is_given in others.items() if is_given), None):
        raise Refused(f"The engine for embeddings has no {other}; leave that out.")
    if settings.pipeline_parallel > (layers := config.num_hidden_layers):
        raise Refused(
            f"--pipeline-parallel is {settings.pipeline_parallel}, but the model has {layers} layers; lower it."
        )


def choose_engine(settings: WorkerSettings, models: Models, device: str, config: Any, has_own_code: bool) -> str:
    """For a model that generates text."""
    gaudi = settings.gaudi.given()
    _check_gaudi_flags(settings, device)
    if settings.ranks > settings.tensor_parallel:
        raise Refused("--data-parallel and --pipeline-parallel are for embedding models; start more workers instead.")
    obstacles = [
        *(f"it has no {flag}" for flag in (*settings.decoding.given(), *gaudi) if flag not in _FOR_BOTH_ENGINES),
        *["on Gaudi it has no --no-static-shapes"] * (device == "hpu" and settings.static_shapes is False),
        *filter(None, [why_not_planned(config), _why_no_mixture(settings, device, config)]),
    ]
    if settings.engine == "planned" and obstacles:
        raise Refused(f"The planned engine cannot be used: {obstacles[0]}; use --engine padded.")
    doubts = {
        "it has not run on a Gaudi card": device == "hpu",
        "FP8 takes it only with --engine planned": settings.fp8 and not settings.static_shapes,
        "the model runs its own code": has_own_code,
    }
    reason = next(iter([*obstacles, *(doubt for doubt, applies in doubts.items() if applies)]), None)
    engine = settings.engine if settings.engine != "auto" else "padded" if reason else "planned"
    check_features(engine, device, wanted_features(settings, models), next(iter(obstacles), None))
    if engine == "padded" and device != "hpu" and settings.static_shapes is not None:
        raise Refused(
            f"Off Gaudi, {flag_of('static_shapes', settings.static_shapes)} is for the planned engine; leave it out."
        )
    if settings.engine == "auto" and reason:
        log.info(f"Using the padded engine instead of the planned one: {reason}.")
    return engine


def _why_no_mixture(settings: WorkerSettings, device: str, config: Any) -> str | None:
    others = {
        "in static shapes": device == "hpu" or settings.static_shapes,
        "across ranks without --enable-expert-parallel": settings.ranks > 1 and not settings.enable_expert_parallel,
        "quantized": settings.fp8 or getattr(config, "quantization_config", None),
        "from disk": settings.loading.disk_offload,
    }
    other = next((name for name, is_given in others.items() if is_given), None)
    return f"it does not run a mixture of experts {other}" if other and architecture_of(config).is_mixture else None


def _check_gaudi_flags(settings: WorkerSettings, device: str) -> None:
    if device != "hpu" and (flag := min(settings.gaudi.given().keys() - {"--verbose-workers"}, default=None)):
        raise Refused(f"{flag} is for Gaudi, and the device is {device}; leave it out.")
