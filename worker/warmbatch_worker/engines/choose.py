"""Picks the engine, before any library is patched."""

import logging
from typing import Any

from warmbatch_worker.engines.planned.stock import why_unsupported
from warmbatch_worker.errors import Refused
from warmbatch_worker.settings import WorkerSettings, flag_of

log = logging.getLogger(__name__)

_FOR_BOTH_ENGINES = {"--hpu-mode", "--no-const-serialization", "--verbose-workers"}


def choose_engine(settings: WorkerSettings, device: str, config: Any, has_own_code: bool) -> str:
    gaudi = settings.gaudi.given()
    if device != "hpu" and (flag := next((flag for flag in gaudi if flag != "--verbose-workers"), None)):
        raise Refused(f"{flag} is for Gaudi, and the device is {device}; leave it out.")
    if settings.fp8 and device == "cuda":
        raise Refused("--quantize fp8 runs on Gaudi, and simulated on a CPU, but not on CUDA; leave it out.")
    obstacles = [
        *(f"it has no {flag}" for flag in (*settings.decoding.given(), *gaudi) if flag not in _FOR_BOTH_ENGINES),
        *["on Gaudi it has no --no-static-shapes"] * (device == "hpu" and settings.static_shapes is False),
        *filter(None, [why_unsupported(config)]),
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
    if engine == "padded" and device != "hpu" and settings.static_shapes is not None:
        raise Refused(
            f"Off Gaudi, {flag_of('static_shapes', settings.static_shapes)} is for the planned engine; leave it out."
        )
    if settings.engine == "auto" and reason:
        log.info(f"Using the padded engine instead of the planned one: {reason}.")
    return engine
