"""The rows of the model types for embeddings, which are tested against sentence-transformers."""

from dataclasses import replace
from typing import Any

from warmbatch_worker.architectures.encoder_support import EncoderSupport, PostNormLayer
from warmbatch_worker.architectures.row import Architecture, GaudiSupport


def _after_pad_token(config: Any) -> int:
    return int(config.pad_token_id) + 1


def _mpnet_position_bias(model: Any, context: int) -> Any:
    return model.encoder.compute_position_bias(model.get_input_embeddings().weight.new_empty(1, context))


def _t5_position_bias(model: Any, context: int) -> Any:
    return model.encoder.block[0].layer[0].SelfAttention.compute_bias(context, context)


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

# E5 is a BERT or an XLM-RoBERTa.
ENCODERS: dict[str, Architecture] = {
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
