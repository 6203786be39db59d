"""The rows of the model types that the encoder engine runs, which are tested against sentence-transformers."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from warmbatch_worker.architectures.encoder_support import (
    ClassifierHead,
    EncoderSupport,
    PostNormLayer,
    RotaryLayer,
    Visibility,
)
from warmbatch_worker.architectures.row import Architecture, GaudiSupport


def _after_pad_token(config: Any) -> int:
    return int(config.pad_token_id) + 1


def _mpnet_position_bias(model: Any, context: int) -> Any:
    return model.encoder.compute_position_bias(model.get_input_embeddings().weight.new_empty(1, context))


def _t5_position_bias(model: Any, context: int) -> Any:
    return model.encoder.block[0].layer[0].SelfAttention.compute_bias(context, context)


def _sliding_layers(config: Any) -> list[bool]:
    return [kind == "sliding_attention" for kind in config.layer_types]


def _modernbert_visibility(config: Any, saved: dict[str, Any]) -> list[Visibility]:
    if hasattr(config, "layer_types"):
        sliding = _sliding_layers(config)
    else:  # Transformers 4.
        sliding = [bool(layer % config.global_attn_every_n_layers) for layer in range(config.num_hidden_layers)]
    return [Visibility(reach=config.local_attention // 2 if slides else None) for slides in sliding]


def _causal(config: Any, sliding: list[bool]) -> list[Visibility]:
    return [Visibility(is_causal=True, reach=config.sliding_window - 1 if slides else None) for slides in sliding]


def _mistral_visibility(config: Any, saved: dict[str, Any]) -> list[Visibility]:
    return _causal(config, [config.sliding_window is not None] * config.num_hidden_layers)


def _qwen_visibility(config: Any, saved: dict[str, Any]) -> list[Visibility]:
    return _causal(config, _sliding_layers(config))


def _gemma3_visibility(config: Any, saved: dict[str, Any]) -> list[Visibility]:
    """EmbeddingGemma sees half its window on each side. Each version of transformers rewrites that in its own way."""
    if not saved.get("use_bidirectional_attention"):
        return _qwen_visibility(config, saved)
    return [Visibility(reach=saved["sliding_window"] // 2 if slides else None) for slides in _sliding_layers(config)]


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

_MODERNBERT_LAYER = RotaryLayer(
    attention_norm="attn_norm",
    query_key_value=("attn.Wqkv",),
    output="attn.Wo",
    mlp_norm="mlp_norm",
    gate_up=("mlp.Wi",),
    activation="mlp.act",
    down="mlp.Wo",
)
_LLAMA_LAYER = RotaryLayer(
    attention_norm="input_layernorm",
    query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate_up=("mlp.gate_proj", "mlp.up_proj"),
    activation="mlp.act_fn",
    down="mlp.down_proj",
)
_QWEN3_LAYER = replace(_LLAMA_LAYER, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
_GEMMA3_LAYER = replace(
    _QWEN3_LAYER,
    output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    down_norm="post_feedforward_layernorm",
)

_BERT = EncoderSupport(
    layers="encoder.layer",
    layer=_BERT_LAYER,
    embedding_norm="embeddings.LayerNorm",
    head=ClassifierHead(dense="bert.pooler.dense", activation="Tanh", output="classifier"),
)
_ROBERTA = replace(
    _BERT,
    first_position=_after_pad_token,
    head=ClassifierHead(dense="classifier.dense", activation="Tanh", output="classifier.out_proj"),
)
_QWEN2 = EncoderSupport(
    layers="layers", layer=_LLAMA_LAYER, final_norm="norm", visibility=_qwen_visibility, is_decoder=True
)

# E5 is a BERT or an XLM-RoBERTa.
ENCODERS: dict[str, Architecture] = {
    "bert": Architecture(encoder=_BERT),
    "distilbert": Architecture(
        encoder=replace(
            _BERT,
            layers="transformer.layer",
            layer=_DISTILBERT_LAYER,
            head=ClassifierHead(dense="pre_classifier", activation="ReLU", output="classifier"),
        )
    ),
    "modernbert": Architecture(
        encoder=EncoderSupport(
            layers="layers",
            layer=_MODERNBERT_LAYER,
            embedding_norm="embeddings.norm",
            final_norm="final_norm",
            visibility=_modernbert_visibility,
            head=ClassifierHead(
                dense="head", activation="Identity", output="classifier", pooling=attrgetter("classifier_pooling")
            ),
        )
    ),
    "mpnet": Architecture(
        encoder=replace(
            _ROBERTA, layer=_MPNET_LAYER, first_position=lambda config: 2, position_bias=_mpnet_position_bias
        )
    ),
    "roberta": Architecture(encoder=_ROBERTA),
    "t5": Architecture(
        encoder=EncoderSupport(
            layers="encoder.block",
            layer=None,
            final_norm="encoder.final_layer_norm",
            attention_scale=lambda config: 1.0,
            position_bias=_t5_position_bias,
            encoder_class="T5EncoderModel",
        ),
        gaudi=GaudiSupport(static_shapes=True),
    ),
    "xlm-roberta": Architecture(encoder=_ROBERTA),
}

# These types have their rows among the decoders, and the table adds this part to them.
DECODER_EMBEDDERS: dict[str, EncoderSupport] = {
    "gemma3_text": replace(
        _QWEN2,
        layer=_GEMMA3_LAYER,
        visibility=_gemma3_visibility,
        attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    ),
    "mistral": replace(_QWEN2, visibility=_mistral_visibility),
    "qwen2": _QWEN2,
    "qwen3": replace(_QWEN2, layer=_QWEN3_LAYER),
}
