"""Repairs the sliding window of optimum-habana's Mistral and Mixtral.

Their masks show a prompt's tokens one key too many. In a decode step, Mistral's hides every key once the padded row is
longer than the window, and Mixtral's has the wrong length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor


def repair_sliding_windows() -> None:
    from optimum.habana.transformers.models.mistral import modeling_mistral as mistral
    from optimum.habana.transformers.models.mixtral import modeling_mixtral as mixtral

    mistral._gaudi_prepare_4d_causal_attention_mask = partial(_mask, mistral._gaudi_prepare_4d_causal_attention_mask)
    mixtral._prepare_4d_causal_attention_mask = partial(_mask, mixtral._prepare_4d_causal_attention_mask)


def _mask(
    build: Callable[..., Any],
    seen: Tensor | None,
    shape: tuple[int, int],
    states: Tensor,
    cached: int,
    sliding_window: int | None = None,
) -> Any:
    """`build` is the model's own function. `seen` is 1 for each key that is not padding, as [rows, keys]."""
    if not sliding_window:
        return build(seen, shape, states, cached)
    if seen is None or shape[1] > 1:
        return build(seen, shape, states, cached, sliding_window - 1)
    newer_keys = seen.sum(-1, keepdim=True) - seen.cumsum(-1)
    return build(seen * (newer_keys < sliding_window), shape, states, cached)
