"""The part of a row that says how the encoder engine runs a model type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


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
