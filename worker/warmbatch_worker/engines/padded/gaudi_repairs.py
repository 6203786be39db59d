"""Applies optimum-habana's patches, and makes up for what its last release lacks. Each repair has a test."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.engines.padded.gaudi_starcoder2 import repair_starcoder2
from warmbatch_worker.engines.padded.gaudi_windows import repair_sliding_windows


@cache
def patch_transformers() -> None:
    """Apply optimum-habana's patches. They hold for the whole process, and cannot be undone."""
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    # A model's package remembers each class that it was asked for, as our checks have done. It would go on handing
    # out that class, with half its parts replaced, and the model would silently give wrong tokens.
    for name, package in list(sys.modules.items()):
        if name.startswith("transformers.models.") and name.count(".") == 2:
            for remembered in [key for key, value in vars(package).items() if inspect.isclass(value)]:
                if remembered in vars(package).get("_class_to_module", ()):
                    delattr(package, remembered)
    adapt_transformers_to_gaudi()
    repair_starcoder2()
    _repair_gemma()
    _repair_mixtral()
    repair_sliding_windows()


def _repair_gemma() -> None:
    """Normalize the sum of attention and residual. Its Gemma normalizes attention alone, and gives wrong tokens."""
    from optimum.habana.transformers.models.gemma.modeling_gemma import GaudiGemmaDecoderLayer

    def post_attn_pre_mlp(layer: Any, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual.add_(layer.self_attn.post_attn_forward(attended))
        return layer.mlp.pre_mlp_forward(layer.post_attention_layernorm(residual)), residual

    GaudiGemmaDecoderLayer.post_attn_pre_mlp = post_attn_pre_mlp


def _repair_mixtral() -> None:
    """Keep its Mixtral from the mask for SDPA, which transformers leaves out if no row is padded."""
    from optimum.habana.transformers.models.mixtral.modeling_mixtral import GaudiMixtralForCausalLM

    GaudiMixtralForCausalLM._supports_sdpa = False


def patch_peft() -> None:
    """Patch PEFT for the adapters that are not merged. Learned embeddings need nothing, being token ids here."""
    import peft
    from optimum.habana.peft.layer import GaudiAdaptedAttention_getattr, GaudiAdaptedAttentionPreAttnForward
    from optimum.habana.peft.peft_model import gaudi_prepare_inputs_for_generation
    from peft.tuners.adaption_prompt.layer import AdaptedAttention

    peft.PeftModelForCausalLM.prepare_inputs_for_generation = gaudi_prepare_inputs_for_generation
    AdaptedAttention.pre_attn_forward = GaudiAdaptedAttentionPreAttnForward
    AdaptedAttention.__getattr__ = GaudiAdaptedAttention_getattr


def keep_one_logit(model: Any) -> None:
    """Replace optimum-habana's `logits_to_keep=None`, which a class that it has not adapted takes for an index."""

    def repair(_: Any, positional: Any, arguments: dict[str, Any]) -> Any:
        return (positional, arguments | {"logits_to_keep": 1}) if arguments.get("logits_to_keep", 0) is None else None

    model.register_forward_pre_hook(repair, with_kwargs=True)


def keep_cache_type(model: Any) -> None:
    """Keep the KV cache in the activations' type.

    With simulated FP8, optimum-habana makes it in the weights' type, though nothing converts what goes into it.
    """
    for module in model.modules():
        dtype = getattr(getattr(module, "k_proj", None), "hp_dtype", None)
        if dtype and _is_plain_cache(getattr(module, "k_cache", None)):
            module.get_k_proj_weight_dtype = lambda dtype=dtype: dtype


def has_fp8_cache(model: Any) -> bool:
    """Return whether Neural Compressor has turned all of the model's KV cache into FP8."""
    caches = [getattr(module, name, None) for module in model.modules() for name in ("k_cache", "v_cache")]
    return {type(cache).__name__ for cache in caches if cache is not None} == {"PatchedKVCache"}


def keep_fused_attention_unquantized(model: Any) -> None:
    """Hide the fused kernel from Neural Compressor, which makes a module that it has not measured raise an error."""
    name = "fused_scaled_dot_product_attention"
    for module in list(model.modules()):
        if name in module._modules:
            vars(module)[name] = module._modules.pop(name)


def _is_plain_cache(module: Any) -> bool:
    return type(module).__name__ == "KVCache"


def report_hidden_states(model: Any) -> None:
    """Make the model return its last hidden states, which contrastive search needs."""

    def add(_: Any, __: Any, output: Any) -> Any:
        output["hidden_states"] = output.get("hidden_states") or (output.last_hidden_state,)
        return output

    model.base_model.register_forward_hook(add)


def mask_behind_prefix(model: Any, length: int) -> None:
    """Build the prompt's attention mask for a model with an adapter's prefix.

    optimum-habana's mask takes any cache for one that already has room for the prompt, and a prefix has none.
    """

    def mask(_: Any, positional: Any, arguments: dict[str, Any]) -> Any:
        seen = arguments["attention_mask"]
        count = arguments["input_ids"].shape[1]
        if count == 1:
            return None
        causal = torch.ones(count, length + count, dtype=model.dtype, device=seen.device).tril(length)
        return positional, arguments | {"attention_mask": causal * seen[:, None, None].to(model.dtype)}

    model.register_forward_pre_hook(mask, with_kwargs=True)


def allow_drafts(model: Any) -> None:
    """Let assisted decoding crop the cache and add several tokens to it, which optimum-habana's models cannot do."""

    def mask(_: Any, positional: Any, arguments: dict[str, Any]) -> Any:
        layers = arguments.get("past_key_values")
        whole = arguments["attention_mask"].shape[1]
        if not layers or not (cached := layers[0][0].shape[-2]):
            return positional, arguments | {"past_key_values": None}
        new = {name: arguments[name][:, cached - whole :] for name in ("input_ids", "position_ids")}
        causal = torch.ones(whole - cached, whole, dtype=model.dtype, device=model.device).tril(cached)
        return positional, arguments | new | {"attention_mask": causal[None, None]}

    def wrap(_: Any, __: Any, output: Any) -> Any:
        output["past_key_values"] = _Layers(output["past_key_values"])
        return output

    model.register_forward_pre_hook(mask, with_kwargs=True)
    model.register_forward_hook(wrap)


class _Layers(list[Any]):
    def crop(self, length: int) -> None:
        self[:] = [[part[..., :length, :] for part in layer] for layer in self]


class ReusedCaches:
    """Keeps a KV cache for each shape, since a recorded graph goes on using the tensors that it was recorded with.

    optimum-habana keeps only one cache, replaces it when the shape changes, and expects one prompt length for each.
    """

    def __init__(self, model: Any) -> None:
        self._modules = [module for module in model.modules() if _is_plain_cache(module)]  # FP8 wraps them later.
        self._kept: dict[tuple[int, int], list[Tensor | None]] = {}
        self._current = 0, 0

    def switch_to(self, rows: int, prompt: int, answer: int) -> None:
        self._kept[self._current] = [module.cache for module in self._modules]
        self._current = rows, prompt + answer
        for module, kept in zip(self._modules, self._kept.get(self._current, [None] * len(self._modules)), strict=True):
            module.cache = kept
            module.inp_seq_len = prompt
