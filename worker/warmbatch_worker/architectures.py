"""What the worker knows of each model type, as `model_type` in a `config.json` names it.

A type without a row still generates text on the padded engine and on vLLM, though on Gaudi only if that engine is
asked for. A row adds the faster paths, and the tests compare each path that a row claims with transformers' own output.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any


@dataclass(frozen=True, kw_only=True)
class PlannedSupport:
    """How the planned engine runs a model type."""

    min_transformers: int = 4  # The first major version in which its attention can be replaced.
    fused: bool = False  # It has Llama's layout, so the CPU's fused kernels can run it.
    # Its attention projects, may normalize each head, and rotates as Llama's does, so Triton's kernels can do all that.
    llama_attention: bool = False
    mixture_of_experts: bool = False
    gated_mlp: bool = True
    norm_offset: float = 0.0  # What its RMS norms add to their weights.
    # Elsewhere a window in the configuration is a leftover, and only the attention module's own counts.
    window_in_config: bool = False
    caps_attention_scores: bool = False
    divides_logits: bool = False  # By `logits_scaling` in its configuration.
    float32_softmax: bool = False  # Its scores are too large for the fast softmax of Gaudi's fused attention.
    scale_in_config: bool = False  # The attention module has no `scaling`, and GPT-2's switches decide it.


@dataclass(frozen=True, kw_only=True)
class DeepSpeedSupport:
    """How DeepSpeed splits a model type over several ranks."""

    summed: tuple[str, ...]  # The injection policy: the parts of a layer whose results are summed over the ranks.
    reads_checkpoint: bool = False  # DeepSpeed knows all its modules, so each rank can read only its own share.
    checkpoint_of_base_model: bool = False  # Its checkpoints name the weights without the base model's prefix.
    unsplittable: Callable[[Any], str | None] = lambda config: None  # Describes a configuration that cannot be split.


@dataclass(frozen=True, kw_only=True)
class GaudiSupport:
    """What optimum-habana can do with a model type, beyond what the signature of its `forward` shows."""

    static_shapes: bool = False  # Without them, every token has a new shape, which the card must compile.
    # It runs in the padded engine's slots, with fused attention by default. It needs Llama's names and cache modules.
    slots: bool = False
    trim_logits: bool = False
    reuse_cache: bool = False
    prefix_tuning: bool = False
    assisted_decoding: bool = False
    native_tensor_parallel: bool = False
    scoped_all_reduce: bool = False  # Its version of the model asks DeepSpeed for each sum itself.
    compiled_module: str = "model"
    ignores_sliding_window: bool = False  # Its answers are right only in a context that the window covers.
    # It hands the experts to a kernel without calling them, so Neural Compressor never measures them.
    experts_without_fp8: bool = False
    ignores_fast_softmax: bool = False  # Its `forward` takes that argument, and never reads it.
    decodes_wrongly: bool = False  # From the second token on, its answers are not those of transformers.


@dataclass(frozen=True, kw_only=True)
class PostNormLayer:
    """The paths of the modules in a layer of BERT's kind, which normalizes after attention and after the MLP."""

    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    activation: str
    down: str
    mlp_norm: str


@dataclass(frozen=True, kw_only=True)
class EncoderSupport:
    """How the encoder engine makes embeddings with a model type."""

    layers: str  # The path of the list of layers.
    layer: PostNormLayer | None  # None stands for T5's kind of layer, which normalizes first.
    final_norm: str | None = None
    scales_attention: bool = True
    first_position: Callable[[Any], int] = lambda config: 0
    # Takes the model and the context's length, and returns what is added to the attention scores by distance.
    position_bias: Callable[[Any, int], Any] | None = None
    encoder_class: str | None = None  # For an encoder-decoder family: transformers' class for its encoder alone.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    planned: PlannedSupport | None = None
    deepspeed: DeepSpeedSupport | None = None
    native_tensor_parallel: bool = False  # It has Llama's names, and counts its heads from the size of a projection.
    gaudi: GaudiSupport = GaudiSupport()
    encoder: EncoderSupport | None = None
    has_text_model: bool = False  # It has parts for images too, and its `text_config` alone gives its answers to text.
    misreads_padding: bool = False  # Padding changes its answers, so the padded engine runs one row at a time.
    ignores_remote_code: bool = False  # Its repositories have code from before transformers knew it.

    @property
    def is_mixture(self) -> bool:
        """Whether it is a mixture of experts that the planned engine runs."""
        return self.planned is not None and self.planned.mixture_of_experts


def _unsplittable_falcon(config: Any) -> str | None:
    has_one_kv_head = config.multi_query and not config.new_decoder_architecture
    return "a Falcon with ALiBi or a single KV head" if config.alibi or has_one_kv_head else None


def _after_pad_token(config: Any) -> int:
    return int(config.pad_token_id) + 1


def _mpnet_position_bias(model: Any, context: int) -> Any:
    return model.encoder.compute_position_bias(model.get_input_embeddings().weight.new_empty(1, context))


def _t5_position_bias(model: Any, context: int) -> Any:
    return model.encoder.block[0].layer[0].SelfAttention.compute_bias(context, context)


_LLAMA_SUMS = ("self_attn.o_proj", "mlp.down_proj")
_BLOOM_SUMS = ("self_attention.dense", "mlp.dense_4h_to_h")
_BERT_LAYER = PostNormLayer(
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_MPNET_LAYER = replace(
    _BERT_LAYER,
    query="attention.attn.q",
    key="attention.attn.k",
    value="attention.attn.v",
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT_LAYER = PostNormLayer(
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    activation="ffn.activation",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)
# optimum-habana has static shapes for these types, and their rows claim nothing else.
_ONLY_STATIC_SHAPES = (
    "arctic",
    "bart",
    "blip_text_model",
    "codegen",
    "cohere",
    "deci",
    "gpt_neo",
    "idefics2",
    "llava",
    "llava_next",
    "llava_onevision",
    "mamba",
    "minicpm3",
    "mllama",
    "opt",
    "paligemma",
    "persimmon",
    "qwen2_vl",
    "seamless_m4t",
    "stablelm",
    "video_llava",
    "whisper",
    "xglm",
)

ARCHITECTURES: dict[str, Architecture] = {
    # Models that the planned engine runs.
    "gemma": Architecture(
        planned=PlannedSupport(llama_attention=True, norm_offset=1.0),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(static_shapes=True, reuse_cache=True, scoped_all_reduce=True),
    ),
    "gemma2": Architecture(
        planned=PlannedSupport(llama_attention=True, caps_attention_scores=True, norm_offset=1.0),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(static_shapes=True, trim_logits=True, reuse_cache=True, ignores_sliding_window=True),
    ),
    "gemma3_text": Architecture(
        planned=PlannedSupport(llama_attention=True, norm_offset=1.0),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(static_shapes=True, trim_logits=True, ignores_sliding_window=True, decodes_wrongly=True),
    ),
    "glm4": Architecture(planned=PlannedSupport()),
    "gpt2": Architecture(
        planned=PlannedSupport(gated_mlp=False, scale_in_config=True),
        gaudi=GaudiSupport(static_shapes=True, compiled_module="transformer"),
    ),
    "gpt_neox": Architecture(
        planned=PlannedSupport(gated_mlp=False),
        deepspeed=DeepSpeedSupport(summed=("attention.dense", "mlp.dense_4h_to_h")),
        gaudi=GaudiSupport(static_shapes=True, compiled_module="gpt_neox"),
    ),
    "granite": Architecture(planned=PlannedSupport(llama_attention=True, divides_logits=True)),
    "llama": Architecture(
        planned=PlannedSupport(llama_attention=True, fused=True),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS, reads_checkpoint=True),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(
            static_shapes=True,
            slots=True,
            trim_logits=True,
            reuse_cache=True,
            prefix_tuning=True,
            assisted_decoding=True,
            native_tensor_parallel=True,
            scoped_all_reduce=True,
        ),
    ),
    "ministral": Architecture(planned=PlannedSupport(llama_attention=True, min_transformers=5)),
    "mistral": Architecture(
        planned=PlannedSupport(llama_attention=True, fused=True, window_in_config=True),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS, reads_checkpoint=True),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(
            static_shapes=True, slots=True, trim_logits=True, reuse_cache=True, ignores_sliding_window=True
        ),
    ),
    "mixtral": Architecture(
        planned=PlannedSupport(llama_attention=True, mixture_of_experts=True, window_in_config=True),
        gaudi=GaudiSupport(static_shapes=True, reuse_cache=True, ignores_sliding_window=True),
    ),
    "olmo2": Architecture(planned=PlannedSupport()),
    "olmo3": Architecture(planned=PlannedSupport(min_transformers=5)),
    "phi3": Architecture(planned=PlannedSupport(llama_attention=True, window_in_config=True)),
    "qwen2": Architecture(
        planned=PlannedSupport(llama_attention=True, fused=True, float32_softmax=True),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS, reads_checkpoint=True),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(
            static_shapes=True,
            slots=True,
            trim_logits=True,
            reuse_cache=True,
            scoped_all_reduce=True,
            ignores_fast_softmax=True,
        ),
    ),
    "qwen2_moe": Architecture(
        planned=PlannedSupport(llama_attention=True, mixture_of_experts=True, min_transformers=5, float32_softmax=True),
        gaudi=GaudiSupport(
            static_shapes=True, trim_logits=True, reuse_cache=True, experts_without_fp8=True, ignores_fast_softmax=True
        ),
    ),
    "qwen3": Architecture(
        planned=PlannedSupport(llama_attention=True, fused=True),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS, reads_checkpoint=True),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(static_shapes=True, slots=True, trim_logits=True, reuse_cache=True),
    ),
    "qwen3_moe": Architecture(
        planned=PlannedSupport(llama_attention=True, mixture_of_experts=True),
        gaudi=GaudiSupport(
            static_shapes=True, slots=True, trim_logits=True, reuse_cache=True, experts_without_fp8=True
        ),
    ),
    "smollm3": Architecture(planned=PlannedSupport()),
    # Models that only the padded engine runs.
    "baichuan": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
    "bloom": Architecture(
        deepspeed=DeepSpeedSupport(summed=_BLOOM_SUMS, reads_checkpoint=True, checkpoint_of_base_model=True),
        gaudi=GaudiSupport(static_shapes=True, compiled_module="transformer"),
    ),
    "chatglm": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
    "deepseek_v2": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
    "deepseek_v3": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
    "falcon": Architecture(
        deepspeed=DeepSpeedSupport(summed=_BLOOM_SUMS, reads_checkpoint=True, unsplittable=_unsplittable_falcon),
        gaudi=GaudiSupport(static_shapes=True, trim_logits=True, reuse_cache=True, scoped_all_reduce=True),
    ),
    "gpt_bigcode": Architecture(gaudi=GaudiSupport(static_shapes=True, compiled_module="transformer")),
    "gpt_oss": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
    "gptj": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
    "llama4_text": Architecture(misreads_padding=True),  # Its attention goes by a token's place in the batch.
    "mpt": Architecture(
        deepspeed=DeepSpeedSupport(summed=("attn.out_proj", "ffn.down_proj")),
        gaudi=GaudiSupport(static_shapes=True, compiled_module="transformer"),
        ignores_remote_code=True,  # That code refuses padding.
    ),
    "phi": Architecture(gaudi=GaudiSupport(static_shapes=True, trim_logits=True, reuse_cache=True)),
    "starcoder2": Architecture(
        deepspeed=DeepSpeedSupport(summed=("self_attn.o_proj", "mlp.c_proj")),
        gaudi=GaudiSupport(
            static_shapes=True, trim_logits=True, reuse_cache=True, scoped_all_reduce=True, ignores_sliding_window=True
        ),
    ),
    **dict.fromkeys(_ONLY_STATIC_SHAPES, Architecture(gaudi=GaudiSupport(static_shapes=True))),
    # Composite models. The row of the text model's own type says how that runs.
    "gemma3": Architecture(has_text_model=True, gaudi=GaudiSupport(static_shapes=True)),
    **dict.fromkeys(("llama4", "mistral3", "qwen3_5", "qwen3_5_moe"), Architecture(has_text_model=True)),
    # Models for embeddings, which are tested against sentence-transformers. E5 is a BERT or an XLM-RoBERTa.
    "bert": Architecture(encoder=EncoderSupport(layers="encoder.layer", layer=_BERT_LAYER)),
    "distilbert": Architecture(encoder=EncoderSupport(layers="transformer.layer", layer=_DISTILBERT_LAYER)),
    "mpnet": Architecture(
        encoder=EncoderSupport(
            layers="encoder.layer",
            layer=_MPNET_LAYER,
            first_position=lambda config: 2,
            position_bias=_mpnet_position_bias,
        )
    ),
    "roberta": Architecture(
        encoder=EncoderSupport(layers="encoder.layer", layer=_BERT_LAYER, first_position=_after_pad_token)
    ),
    "t5": Architecture(
        encoder=EncoderSupport(
            layers="encoder.block",
            layer=None,
            final_norm="encoder.final_layer_norm",
            scales_attention=False,
            position_bias=_t5_position_bias,
            encoder_class="T5EncoderModel",
        ),
        gaudi=GaudiSupport(static_shapes=True),
    ),
    "xlm-roberta": Architecture(
        encoder=EncoderSupport(layers="encoder.layer", layer=_BERT_LAYER, first_position=_after_pad_token)
    ),
}
_UNLISTED = Architecture()


def architecture_named(model_type: str) -> Architecture:
    """Return a model type's row. A type that is not listed gets a row that claims nothing."""
    return ARCHITECTURES.get(model_type, _UNLISTED)


def architecture_of(config: Any) -> Architecture:
    """Return the row for a model's configuration."""
    return architecture_named(config.model_type)


def planned_support(config: Any) -> PlannedSupport:
    """Return the planned engine's part of the row, for a model that has been accepted for that engine."""
    planned = architecture_of(config).planned
    assert planned is not None
    return planned


def encoder_support(config: Any) -> EncoderSupport:
    """Return the encoder engine's part of the row, for a model that has been accepted for embeddings."""
    encoder = architecture_of(config).encoder
    assert encoder is not None
    return encoder


def model_types(has_support: Callable[[Architecture], object]) -> list[str]:
    """Return the model types whose rows pass a test, in alphabetical order."""
    return sorted(name for name, architecture in ARCHITECTURES.items() if has_support(architecture))


def why_not_planned(config: Any) -> str | None:
    """Return why the planned engine cannot run a model's architecture, or None if it can."""
    planned = architecture_of(config).planned
    if planned is None:
        return f"it does not run {config.model_type} models"
    if _transformers_major_version() < planned.min_transformers:
        return f"it runs {config.model_type} models only with transformers {planned.min_transformers}"
    return None


def _transformers_major_version() -> int:
    return int(version("transformers").partition(".")[0])
