"""The bridge's inference mode, which quantized models need. Its functions' names differ between releases."""

import inspect
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

log = logging.getLogger(__name__)


def enter_inference_mode(htcore: Any) -> None:
    """Turn the mode on. This must come before any tensor is on the card."""
    with _prints_logged():
        _newest(htcore, "hpu_inference_set_env", "hpu_set_inference_env", "hpu_set_env")()


def mark_scales_constant(htcore: Any, model: Any) -> None:
    """Let the compiler fold the scales of a model that is on the card, but not its weights."""
    initialize = _newest(htcore, "hpu_inference_initialize", "hpu_initialize")
    with _prints_logged():
        if "mark_scales" in inspect.signature(initialize).parameters:
            initialize(model, mark_scales=True, mark_non_scales=False)
        else:
            initialize(model, mark_only_scales_as_const=True)


def _newest(htcore: Any, *names: str) -> Any:
    return next(getattr(htcore, name) for name in names if hasattr(htcore, name))


@contextmanager
def _prints_logged() -> Iterator[None]:
    """Keep the bridge's notices off standard output, where results may go. It prints one whatever it is given."""
    with redirect_stdout(io.StringIO()) as printed:
        yield
    if notice := printed.getvalue().strip():
        log.debug(notice)
