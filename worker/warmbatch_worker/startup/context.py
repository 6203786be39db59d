"""The limits that a device and its libraries put on a worker's context."""

import logging
from typing import Any

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.padded.gaudi_options import uses_slots
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to

log = logging.getLogger(__name__)

_COMPILED_CONTEXT = 4096  # Each doubling adds shapes, and time to every start.


def capped_context(context: int, settings: WorkerSettings, device: str) -> int:
    """Return the model's context, or a shorter one if shapes are compiled and the operator has named none."""
    if settings.max_model_len or context <= _COMPILED_CONTEXT or not (device == "hpu" or settings.static_shapes):
        return context
    log.info(f"Compiling for a context of {_COMPILED_CONTEXT:,} tokens; {option_name('max_model_len')} allows more.")
    return _COMPILED_CONTEXT


def check_sliding_window(resolved: ResolvedConfig, config: Any) -> None:
    """Refuse a context that is longer than a sliding window which optimum-habana would not apply."""
    is_ignored = resolved.uses_optimum_habana and architecture_of(config).gaudi.ignores_sliding_window
    if not is_ignored or uses_slots(config, resolved):  # Slots have masks of their own.
        return
    if config.sliding_window and config.sliding_window < resolved.context:
        raise Refused(
            f"optimum-habana ignores the sliding window of {config.model_type} models; use "
            f"{option_set_to('max_model_len', config.sliding_window)} or less."
        )
