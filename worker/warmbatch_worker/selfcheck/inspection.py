"""Looks for the features of a model that a comparison on short texts would miss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from warmbatch_worker.engines.planned.backend import CacheShape
from warmbatch_worker.engines.planned.hf_model import decoder_of
from warmbatch_worker.engines.planned.windows import Window, layer_windows
from warmbatch_worker.selfcheck.module_copy import copy_modules

_IMPLEMENTATION = "warmbatch_inspection"
_TOKENS = 37  # No other size in a model is likely to be this prime.
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# The planned engine honours the first three, the mask shows the window, and the others change no result.
_KNOWN_ARGUMENTS = {
    "scaling",
    "softcap",
    "s_aux",
    "sliding_window",
    "position_ids",
    "cache_position",
    "is_causal",
    "return_dict",
}


class _Mask(NamedTuple):
    """Transformers' own rule for which keys a query sees. It holds for any length."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class _Call(NamedTuple):
    shapes: list[tuple[int, int]]  # The heads and their size, of the queries, the keys and the values.
    mask: object
    arguments: dict[str, Any]


def feature_in_config(config: Any) -> str | None:
    """Return a feature that the planned engine lacks, as far as the configuration shows one."""
    if config.is_encoder_decoder:
        return "an encoder"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"layers of the kind `{min(others)}`"
    if getattr(config, "kv_lora_rank", None):
        return "latent attention"
    if "longrope" in str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)):
        return "rotary frequencies that depend on a text's length"
    return None


def feature_in_code(twin: Any, context: int) -> str | None:
    """Return a feature that the planned engine lacks, as far as the model's calls of attention show one."""
    calls, counts_places = _watch(copy_modules(twin))
    windows = layer_windows(twin.config, context)
    if len(calls) != len(windows):
        return "layers that do not attend exactly once"
    if counts_places:
        return "attention that depends on a token's place in the batch"
    shape = CacheShape.of(twin.config)
    for call, window in zip(calls, windows, strict=True):
        if call.shapes != [(shape.heads, shape.head_size), *[(shape.kv_heads, shape.head_size)] * 2]:
            return "heads of other sizes than its configuration names"
        if unknown := call.arguments.keys() - _KNOWN_ARGUMENTS:
            return f"attention that takes `{min(unknown)}`"
        if not isinstance(call.mask, _Mask) or not _is_window(call.mask, window, context):
            return "an attention mask of its own"
    return None


def _watch(model: Any) -> tuple[list[_Call], bool]:
    """Run the model, and return its calls of attention and whether its attention modules number the tokens."""
    calls = []

    def attention(_: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **arguments: Any) -> Any:
        given = {name: each for name, each in arguments.items() if isinstance(each, Tensor) or each}
        calls.append(_Call([(each.shape[1], each.shape[3]) for each in (query, key, value)], attention_mask, given))
        return query.new_zeros(1, _TOKENS, query.shape[1], value.shape[3]), None

    AttentionInterface.register(_IMPLEMENTATION, attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, lambda mask_function, **_: _Mask(mask_function))
    model.config._attn_implementation = _IMPLEMENTATION
    watcher = _PlaceWatcher()
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(lambda *_: setattr(watcher, "is_watching", True))
            module.register_forward_hook(lambda *_: setattr(watcher, "is_watching", False))
    tokens = torch.arange(_TOKENS)[None]
    with watcher:
        decoder_of(model)(input_ids=tokens, position_ids=tokens, attention_mask=tokens >= 0, use_cache=False)
    return calls, watcher.has_counted


class _PlaceWatcher(TorchFunctionMode):
    """Notices code that numbers the tokens itself. In a flat batch, those numbers are not their positions."""

    is_watching = False
    has_counted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.is_watching and func is torch.arange and len(result) == _TOKENS:
            self.has_counted = True
        return result


def _is_window(mask: _Mask, window: Window, context: int) -> bool:
    """Return whether the mask is that window, for queries up to the end of the context."""
    keys = torch.arange(context)
    zero = torch.tensor(0)
    return all(
        mask.sees(zero, zero, query, keys).equal((keys <= query) & (keys >= window.oldest_seen(query)))
        for query in torch.tensor([0, context // 3, context - 1])
    )
