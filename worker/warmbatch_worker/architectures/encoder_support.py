"""The part of a row that says how the encoder engine runs a model type."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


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
class RotaryLayer:
    """The paths of the modules in a layer that normalizes first, rotates its queries and keys, and has a gated MLP."""

    attention_norm: str
    query_key_value: tuple[str, ...]  # Three projections, or one that makes all three.
    query_norm: str | None = None
    key_norm: str | None = None
    output: str
    output_norm: str | None = None
    mlp_norm: str
    gate_up: tuple[str, ...]  # Two projections, or one that makes both.
    activation: str
    down: str
    down_norm: str | None = None


class Visibility(NamedTuple):
    """Which tokens of its text a token attends to, in one layer."""

    is_causal: bool = False
    reach: int | None = None  # In a sliding window, the distance of the farthest.


@dataclass(frozen=True, kw_only=True)
class ClassifierHead:
    """The paths of the modules that transformers' class for sequence classification puts after the pooling."""

    dense: str
    activation: str  # The name of a class in `torch.nn`.
    output: str
    pooling: Callable[[Any], str] = lambda config: "cls"


def _all_tokens(config: Any, saved: dict[str, Any]) -> list[Visibility]:
    return [Visibility() for _ in range(config.num_hidden_layers)]


@dataclass(frozen=True, kw_only=True)
class EncoderSupport:
    """How the encoder engine runs a model type. The paths start at the model without its head."""

    layers: str  # The path of the list of layers.
    layer: PostNormLayer | RotaryLayer | None  # None stands for T5's kind of layer, which normalizes first.
    embedding_norm: str | None = None
    final_norm: str | None = None
    attention_scale: Callable[[Any], float | None] = lambda config: None  # None is the usual one.
    # Takes the configuration, as transformers reads it and as it was saved, and describes each layer.
    visibility: Callable[[Any, dict[str, Any]], list[Visibility]] = _all_tokens
    first_position: Callable[[Any], int] = lambda config: 0
    # Takes the model and the context's length, and returns what is added to the attention scores by distance.
    position_bias: Callable[[Any, int], Any] | None = None
    encoder_class: str | None = None  # For an encoder-decoder family: transformers' class for its encoder alone.
    is_decoder: bool = False  # Most checkpoints of this type generate text, and only some were trained to embed.
    head: ClassifierHead | None = None
