"""Picks the engine, before any library is patched."""

import logging
from typing import Any

from warmbatch_worker.engines.planned.stock import why_unsupported
from warmbatch_worker.errors import Refused
from warmbatch_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def choose_engine(settings: WorkerSettings, device: str, config: Any, has_own_code: bool) -> str:
    if device != "hpu" and (flag := next(iter(settings.gaudi.given()), None)):
        raise Refused(f"{flag} is for Gaudi, and the device is {device}; leave it out.")
    if settings.fp8 and device == "cuda":
        raise Refused("--quantize fp8 runs on Gaudi, and simulated on a CPU, but not on CUDA; leave it out.")
    obstacles = [
        *(f"it has no {flag}" for flag in settings.decoding.given()),
        *["it has no FP8"] * bool(settings.fp8),
        *["it does not run on Gaudi"] * (device == "hpu"),
        *filter(None, [why_unsupported(config)]),
    ]
    if settings.engine == "planned" and obstacles:
        raise Refused(f"The planned engine cannot be used: {obstacles[0]}; use --engine padded.")
    if settings.engine != "auto":
        return settings.engine
    if reason := next(iter(obstacles), "the model runs its own code" if has_own_code else None):
        log.info(f"Using the padded engine instead of the planned one: {reason}.")
    return "padded" if reason else "planned"
