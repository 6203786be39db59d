"""The context that a worker gets where every shape is compiled at the start."""

import logging

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.options import option_name

log = logging.getLogger(__name__)

_COMPILED_CONTEXT = 4096  # Each doubling adds shapes, and time to every start.


def capped_context(context: int, settings: WorkerSettings, device: str) -> int:
    """Return the model's context, or a shorter one if shapes are compiled and the operator has named none."""
    if settings.max_model_len or context <= _COMPILED_CONTEXT or not (device == "hpu" or settings.static_shapes):
        return context
    log.info(f"Compiling for a context of {_COMPILED_CONTEXT:,} tokens; {option_name('max_model_len')} allows more.")
    return _COMPILED_CONTEXT
