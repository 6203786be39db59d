"""The rules about which options go together. `validation` applies them.

What one engine or device can do is in `capabilities`, and what one model type can do is in `architectures`.
Options have the names that `given_options` returns. In a text, such a name in braces is spelled as the caller would,
and so is one with a value, such as {dtype=bfloat16}.
"""

from collections.abc import Callable
from dataclasses import dataclass

from warmbatch_worker.checkpoints.source import SKELETON
from warmbatch_worker.config.layer_partition import parse_partition
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings, given_options


@dataclass(frozen=True)
class NeedsRule:
    """An option that does nothing, or the wrong thing, without something else."""

    option: str
    needed: str
    is_met: Callable[[WorkerSettings], object]


@dataclass(frozen=True)
class Condition:
    """Something that may be true of a worker, once its model and device are known."""

    name: str
    holds: Callable[[ResolvedConfig], object]


@dataclass(frozen=True, kw_only=True)
class ConflictRule:
    """Conditions that rule each other out. The message may name them as {when} and {other}."""

    when: Condition
    others: tuple[Condition, ...]
    message: str = "{when} and {other} cannot be combined; leave one out."


# These two lists need only the options, so they are checked before a model is looked for.

NEEDS = (
    NeedsRule("num_speculative_tokens", "{speculate}", lambda settings: settings.speculate),
    NeedsRule("parallel_strategy", "{tensor_parallel} of 2 or more", lambda settings: settings.tensor_parallel > 1),
    NeedsRule(
        "enable_expert_parallel", "{tensor_parallel} of 2 or more", lambda settings: settings.tensor_parallel > 1
    ),
    NeedsRule(
        "layer_partition",
        "{pipeline_parallel} with as many stages as it has numbers",
        lambda settings: len(parse_partition(settings.layer_partition or "")) == settings.pipeline_parallel,
    ),
    NeedsRule("vllm_args", "{engine=vllm}", lambda settings: settings.engine == "vllm"),
    NeedsRule("offload_memory_bytes", "{disk_offload}", lambda settings: settings.loading.disk_offload),
    NeedsRule("length_penalty", "{num_beams}", lambda settings: settings.decoding.num_beams > 1),
    NeedsRule("force_words", "{num_beams}", lambda settings: settings.decoding.num_beams > 1),
    NeedsRule(
        "penalty_alpha",
        "{contrastive_top_k} of 2 or more",
        lambda settings: (settings.decoding.contrastive_top_k or 0) > 1,
    ),
    NeedsRule("contrastive_top_k", "{penalty_alpha}", lambda settings: settings.decoding.penalty_alpha > 0),
    NeedsRule("bucket_internal", "{bucket_size}", lambda settings: settings.gaudi.bucket_size),
    NeedsRule("reduce_recompile", "{bucket_size}", lambda settings: settings.gaudi.bucket_size),
    NeedsRule(
        "reuse_cache",
        "{bucket_internal} when it has {bucket_size}",
        lambda settings: settings.gaudi.bucket_internal or not settings.gaudi.bucket_size,
    ),
    # A graph returns the same lists on every replay, and an earlier batch's padded cache would still be in them.
    NeedsRule(
        "no_limit_hpu_graphs",
        "{reuse_cache} when it has {bucket_internal}",
        lambda settings: not settings.gaudi.pads_cache_after_prompt,
    ),
    NeedsRule(
        "flash_attention_recompute", "{use_flash_attention}", lambda settings: settings.gaudi.use_flash_attention
    ),
    NeedsRule(
        "flash_attention_fast_softmax", "{use_flash_attention}", lambda settings: settings.gaudi.use_flash_attention
    ),
    NeedsRule(
        "no_flash_attention_fast_softmax", "{use_flash_attention}", lambda settings: settings.gaudi.use_flash_attention
    ),
    # The kernel drops the mask and knows only of padding on the left, so there must be none on the right.
    NeedsRule(
        "flash_attention_causal_mask",
        "{use_flash_attention}, and {reuse_cache} or {bucket_internal}",
        lambda settings: (
            settings.gaudi.use_flash_attention and (settings.gaudi.reuse_cache or settings.gaudi.bucket_internal)
        ),
    ),
)

_FOR_STATIC_SHAPES = ("trim_logits", "static_shapes", "bucket_size", "reuse_cache")
EXCLUDES = {
    "num_beams": ("penalty_alpha", "assistant_model", "bucket_size"),
    "penalty_alpha": ("assistant_model", "no_use_kv_cache", *_FOR_STATIC_SHAPES),
    "force_words": ("reuse_cache",),
    "assistant_model": ("no_use_kv_cache", *_FOR_STATIC_SHAPES),
    "no_static_shapes": _FOR_STATIC_SHAPES,
    "no_use_kv_cache": ("bucket_internal", "reuse_cache"),
    "reduce_recompile": ("bucket_internal",),
    "gpu_memory_utilization": ("kv_cache_memory_bytes",),
    "enable_expert_parallel": ("parallel_strategy",),
}
# The beams would be reordered in a cache that FP8 has replaced.
EXCLUDES_IN_FP8 = {"num_beams": ("reuse_cache",)}
# Transformers 5 has dropped these searches.
NEEDS_TRANSFORMERS_4 = ("penalty_alpha", "force_words")

# The remaining rules need the model and the device too. They are not for vLLM, which judges for itself.

_FINE_WITH_A_PREFIX = {
    "hpu_mode",
    "max_input_tokens",
    "max_new_tokens",
    "bad_words",
    "limit_hpu_graphs",
    "no_bucket_internal",
    "no_reuse_cache",
    "no_use_flash_attention",
    "no_const_serialization",
    "verbose_workers",
}


def _has_options_beyond_a_prefix(resolved: ResolvedConfig) -> bool:
    settings = resolved.settings
    given = set(given_options(settings.decoding, settings.gaudi))
    return bool(given - _FINE_WITH_A_PREFIX) or settings.static_shapes is False


def _is_split(resolved: ResolvedConfig) -> bool:
    return resolved.loader in ("deepspeed", "native")


_FP8 = Condition("FP8", lambda resolved: resolved.settings.fp8)
_FP8_CONFIG = Condition(
    "{quant_config} or QUANT_CONFIG", lambda resolved: resolved.settings.fp8 and resolved.settings.fp8.config
)
_INT8 = Condition("{quantize=int8}", lambda resolved: resolved.settings.int8)
_FOUR_BIT = Condition("4-bit weights", lambda resolved: resolved.is_four_bit)
_QUANTIZED = Condition("a quantized checkpoint", lambda resolved: resolved.quantization)
_ADAPTER = Condition("an adapter", lambda resolved: resolved.models.adapter)
_ADAPTER_IN_LAYERS = Condition(
    "this kind of adapter", lambda resolved: resolved.adaptation.style in ("prefix", "layers")
)
_ASSISTANT = Condition("{assistant_model}", lambda resolved: resolved.models.assistant)
_TENSOR_PARALLEL = Condition("{tensor_parallel}", lambda resolved: resolved.settings.tensor_parallel > 1)
_EXPERT_PARALLEL = Condition("{enable_expert_parallel}", lambda resolved: resolved.settings.enable_expert_parallel)
_DISK_OFFLOAD = Condition("{disk_offload}", lambda resolved: resolved.settings.loading.disk_offload)
_INC_WEIGHTS = Condition("{inc_weights}", lambda resolved: resolved.models.inc_weights)
_OWN_CODE = Condition("a model's own code", lambda resolved: resolved.runs_own_code)
_ON_CPU = Condition("a CPU", lambda resolved: resolved.device == "cpu")
_ON_GAUDI = Condition("Gaudi", lambda resolved: resolved.device == "hpu")
_ON_CUDA = Condition("CUDA", lambda resolved: resolved.device == "cuda")
_FLOAT16 = Condition("float16", lambda resolved: resolved.settings.dtype == "float16")
_FLOAT32 = Condition("float32", lambda resolved: resolved.settings.dtype == "float32")

NEW_WEIGHTS_CONFLICT = ConflictRule(
    when=Condition("new weights", lambda resolved: resolved.settings.takes_new_weights),
    others=(
        Condition("FP8, whose scales were measured on the old ones", _FP8.holds),
        _INT8,
        Condition("an embedding model", lambda resolved: resolved.embedding),
        _FOUR_BIT,
        _QUANTIZED,
        _DISK_OFFLOAD,
        _EXPERT_PARALLEL,
        Condition(
            "an adapter that cannot be merged", lambda resolved: resolved.adaptation.style not in ("none", "merged")
        ),
        _OWN_CODE,
        Condition(
            "{tensor_parallel} if it starts without any",
            lambda resolved: resolved.ranks > 1 and resolved.models.main.kind == SKELETON,
        ),
    ),
    message="A worker cannot take new weights with {other}; start one for each set of weights.",
)

CONFLICTS = (
    ConflictRule(
        when=Condition("A draft model", lambda resolved: resolved.models.draft),
        others=(
            Condition("static shapes", lambda resolved: resolved.device == "hpu" or resolved.settings.static_shapes),
            _TENSOR_PARALLEL,
            _FP8,
            Condition("an adapter with virtual tokens", lambda resolved: resolved.virtual_tokens),
        ),
        message="{when} cannot be combined with {other}; use {speculate=ngram}.",
    ),
    ConflictRule(
        when=Condition("{adapter=NAME=PATH}", lambda resolved: resolved.models.row_adapters),
        others=(Condition("an adapter for all rows", _ADAPTER.holds), _FP8, _FOUR_BIT, _DISK_OFFLOAD, _TENSOR_PARALLEL),
    ),
    NEW_WEIGHTS_CONFLICT,
    ConflictRule(
        when=_INT8,
        others=(
            Condition("{static_shapes}", lambda resolved: resolved.settings.static_shapes),
            _TENSOR_PARALLEL,
            _DISK_OFFLOAD,
            _FOUR_BIT,
            _ADAPTER_IN_LAYERS,
        ),
    ),
    ConflictRule(
        when=Condition("A 4-bit model", lambda resolved: resolved.loader in ("gptq", "inc")),
        others=(_ADAPTER, _ASSISTANT, _TENSOR_PARALLEL, _INC_WEIGHTS, _DISK_OFFLOAD, _FP8),
    ),
    ConflictRule(when=_INC_WEIGHTS, others=(_ADAPTER, _ASSISTANT, _TENSOR_PARALLEL, _DISK_OFFLOAD, _FP8, _QUANTIZED)),
    ConflictRule(
        when=Condition(
            "The checkpoint is quantized already",
            lambda resolved: resolved.quantization and resolved.settings.loading.load_format != "expanded",
        ),
        others=(Condition("{quantize}", lambda resolved: resolved.settings.quantize),),
        message="{when}; leave out {other}, or add {load_format=expanded} to quantize its weights a second time.",
    ),
    ConflictRule(
        when=Condition("The checkpoint rounds its layers' inputs", lambda resolved: resolved.rounds_inputs),
        others=(
            Condition("an adaption prompt", lambda resolved: resolved.adaptation.style == "layers"),
            Condition(
                "{tensor_parallel} in optimum-habana",
                lambda resolved: resolved.ranks > 1 and resolved.uses_optimum_habana,
            ),
        ),
        message="{when}, which cannot be combined with {other}; use {load_format=expanded} to run without that.",
    ),
    ConflictRule(when=_DISK_OFFLOAD, others=(_ADAPTER, _ASSISTANT, _TENSOR_PARALLEL)),
    ConflictRule(
        when=_EXPERT_PARALLEL,
        others=(_ADAPTER,),
        message="{when} and {other} cannot be combined; merge the adapter first.",
    ),
    ConflictRule(
        when=Condition("{tensor_parallel}", _is_split),
        others=(
            _ADAPTER_IN_LAYERS,
            _OWN_CODE,
        ),
        message="{when} cannot split {other}; leave it out.",
    ),
)

# These depend on the device. A dry run skips them, because it may be made on another machine than the job.
DEVICE_CONFLICTS = (
    ConflictRule(
        when=_ON_CPU, others=(_FLOAT16,), message="The CPU kernels have no float16; use {dtype=bfloat16} or float32."
    ),
    ConflictRule(
        when=_ON_GAUDI, others=(_FLOAT16,), message="On Gaudi there is no generating in float16; use {dtype=bfloat16}."
    ),
    ConflictRule(
        when=Condition("{attn_softmax_bf16}", lambda resolved: resolved.settings.gaudi.attn_softmax_bf16),
        others=(_FLOAT32,),
        message="{when} needs {dtype=bfloat16}; leave one out.",
    ),
    ConflictRule(
        when=_ON_GAUDI,
        others=(Condition("4-bit weights", lambda resolved: resolved.is_four_bit and _FLOAT32.holds(resolved)),),
        message="On Gaudi, {other} need {dtype=bfloat16}.",
    ),
    ConflictRule(
        when=Condition("{disk_offload}", lambda resolved: resolved.settings.streams_weights),
        others=(Condition("optimum-habana", lambda resolved: resolved.uses_optimum_habana),),
        message="Through {other}, {when} only spares the host while FP8 converts; add {quantize=fp8}, or use "
        "{engine=planned}.",
    ),
    ConflictRule(
        when=_DISK_OFFLOAD,
        others=(
            Condition(
                "{static_shapes}", lambda resolved: resolved.device == "cuda" and resolved.settings.static_shapes
            ),
        ),
        message="A CUDA graph cannot read weights from disk; leave out {other} or {when}.",
    ),
    ConflictRule(
        when=Condition("DeepSpeed's layers", lambda resolved: resolved.loader == "deepspeed" and resolved.settings.fp8),
        others=(_ON_CPU, _ON_CUDA),
        message="Neural Compressor converts {when} only on Gaudi; use {parallel_strategy=native}.",
    ),
    ConflictRule(
        when=_ON_CUDA,
        others=(_FP8_CONFIG,),
        message="On CUDA, FP8 does not go through Neural Compressor; use {quantize=fp8} without {other}.",
    ),
    ConflictRule(
        when=_ON_CUDA,
        others=(Condition("{disk_offload}", lambda resolved: _FP8.holds(resolved) and _DISK_OFFLOAD.holds(resolved)),),
        message="On CUDA, FP8 and {other} cannot be combined; leave one out.",
    ),
    ConflictRule(
        when=Condition(
            "{parallel_strategy=native}", lambda resolved: resolved.loader == "native" and resolved.uses_optimum_habana
        ),
        others=(_FP8, _ASSISTANT),
        message="{when} has no {other} in optimum-habana; use deepspeed.",
    ),
    ConflictRule(
        when=Condition(
            "prefix tuning", lambda resolved: resolved.adaptation.style == "prefix" and resolved.uses_optimum_habana
        ),
        others=(Condition("options", _has_options_beyond_a_prefix),),
        message="optimum-habana has {when} only without {other}; use {engine=planned}.",
    ),
)
