"""What the Gaudi options come to for one model, where the operator has left them open. This needs no weights."""

from dataclasses import dataclass
from typing import Any

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import given_options

# These ask for something that only `generate()` does.
_NEED_GENERATE = {
    "num_beams",
    "penalty_alpha",
    "assistant_model",
    "no_use_kv_cache",
    "no_static_shapes",
    "no_reuse_cache",
    "no_bucket_internal",
    "no_trim_logits",
    "reduce_recompile",
}


@dataclass(frozen=True, kw_only=True)
class FusedAttention:
    """Where and how the fused attention kernel is used."""

    in_prefill: bool
    in_decode: bool
    recompute: bool
    fast_softmax: bool
    causal: bool

    def arguments(self, is_used: bool) -> dict[str, bool]:
        """Return the arguments by which optimum-habana is told."""
        return {
            "use_flash_attention": is_used,
            "flash_attention_recompute": is_used and self.recompute,
            "flash_attention_fast_softmax": is_used and self.fast_softmax,
            "flash_attention_causal_mask": is_used and self.causal,
        }


def uses_slots(config: Any, resolved: ResolvedConfig) -> bool:
    """Return whether the padded engine runs this model in slots, and not through `generate()`."""
    if not resolved.uses_optimum_habana or not architecture_of(config).gaudi.slots:
        return False
    if resolved.runs_own_code or resolved.adaptation.style in ("prefix", "layers"):
        return False
    return _NEED_GENERATE.isdisjoint(given_options(*resolved.settings.groups))


def fused_attention(config: Any, resolved: ResolvedConfig) -> FusedAttention:
    gaudi = resolved.settings.gaudi
    is_requested = bool(gaudi.use_flash_attention)
    is_default = gaudi.use_flash_attention is None and _is_fused_by_default(config, resolved)
    # FP8 has measured the matrix products of plain attention, and they read an FP8 cache at half the cost.
    in_decode = is_requested or (is_default and not resolved.settings.fp8)
    in_prefill = in_decode or (is_default and uses_slots(config, resolved))
    recompute = gaudi.flash_attention_recompute
    return FusedAttention(
        in_prefill=in_prefill,
        in_decode=in_decode,
        recompute=architecture_of(config).gaudi.slots if recompute is None else recompute,
        fast_softmax=is_requested and gaudi.flash_attention_fast_softmax is not False,
        causal=gaudi.flash_attention_causal_mask,
    )


def options_in_use(config: Any, resolved: ResolvedConfig) -> frozenset[str]:
    """Return the names of the Gaudi options that are on, whether they were given or are the default for this model."""
    names = set(given_options(resolved.settings.gaudi))
    if uses_slots(config, resolved):
        names |= {"reuse_cache", "bucket_internal", "trim_logits"}
    if trims_logits(config, resolved):
        names.add("trim_logits")
    if fused_attention(config, resolved).in_prefill:
        names.add("use_flash_attention")
    return frozenset(names)


def trims_logits(config: Any, resolved: ResolvedConfig) -> bool:
    """Return whether `generate()` scores only a prompt's last token. Behind a prefix it would take the wrong one."""
    is_able = architecture_of(config).gaudi.trim_logits and resolved.adaptation.style != "prefix"
    return is_able and resolved.settings.gaudi.trim_logits is not False


def _is_fused_by_default(config: Any, resolved: ResolvedConfig) -> bool:
    """Float32 is chosen for its exact arithmetic, and the kernel would be compiled for each length that grows."""
    settings = resolved.settings
    has_growing_shapes = (
        settings.static_shapes is False or settings.decoding.penalty_alpha or settings.decoding.assistant_model
    )
    has_other_attention = resolved.runs_own_code or resolved.adaptation.style in ("prefix", "layers")
    is_unsuitable = resolved.dtype == "float32" or has_growing_shapes or has_other_attention
    wants_plain_softmax = settings.gaudi.attn_softmax_bf16
    return architecture_of(config).gaudi.slots and not is_unsuitable and not wants_plain_softmax
