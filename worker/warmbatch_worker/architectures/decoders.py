"""The rows of the model types that generate text."""

from typing import Any

from warmbatch_worker.architectures.row import Architecture, DeepSpeedSupport, GaudiSupport, PlannedSupport


def _unsplittable_falcon(config: Any) -> str | None:
    has_one_kv_head = config.multi_query and not config.new_decoder_architecture
    return "a Falcon with ALiBi or a single KV head" if config.alibi or has_one_kv_head else None


_LLAMA_SUMS = ("self_attn.o_proj", "mlp.down_proj")
_BLOOM_SUMS = ("self_attention.dense", "mlp.dense_4h_to_h")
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
    "llava_next",
    "llava_onevision",
    "mamba",
    "minicpm3",
    "mllama",
    "opt",
    "paligemma",
    "persimmon",
    "seamless_m4t",
    "stablelm",
    "video_llava",
    "whisper",
    "xglm",
)

DECODERS: dict[str, Architecture] = {
    # Models that the planned engine runs without a trial.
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
    "gpt_oss": Architecture(
        planned=PlannedSupport(mixture_of_experts=True), gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)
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
    "llama4_text": Architecture(
        planned=PlannedSupport(mixture_of_experts=True, min_transformers=5),  # 4.55 gives tokens each other's routing.
        misreads_padding=True,  # Its attention goes by a token's place in the batch.
    ),
    "ministral": Architecture(planned=PlannedSupport(llama_attention=True, min_transformers=5)),
    "mistral": Architecture(
        planned=PlannedSupport(llama_attention=True, fused=True),
        deepspeed=DeepSpeedSupport(summed=_LLAMA_SUMS, reads_checkpoint=True),
        native_tensor_parallel=True,
        gaudi=GaudiSupport(
            static_shapes=True, slots=True, trim_logits=True, reuse_cache=True, ignores_sliding_window=True
        ),
    ),
    "mixtral": Architecture(
        planned=PlannedSupport(llama_attention=True, mixture_of_experts=True),
        gaudi=GaudiSupport(static_shapes=True, reuse_cache=True, ignores_sliding_window=True),
    ),
    "olmo2": Architecture(planned=PlannedSupport()),
    "olmo3": Architecture(planned=PlannedSupport(min_transformers=5)),
    "phi3": Architecture(planned=PlannedSupport(llama_attention=True)),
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
    # Models whose rows are for the padded engine alone.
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
    "gptj": Architecture(gaudi=GaudiSupport(static_shapes=True, reuse_cache=True)),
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
    # These ignore the attention mask, or count positions from the start of the padding.
    **dict.fromkeys(("cpmant", "rwkv", "trocr", "xlstm"), Architecture(misreads_padding=True)),
}
