"""One pass through the model, as plain data that any attention can run."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BLOCK_SIZE = 64  # Tokens. Sharing is exact whatever the size; this one is a whole number of vectors on every CPU.


@dataclass(frozen=True, kw_only=True)
class SpanImages:
    """What a sequence's images change about one of its spans."""

    offsets: Any = None  # An array with the places of the span's image tokens, if it has any.
    features: Any = None  # An array `[depth, image tokens, width]`.
    rotary_shifts: Any = None  # An array `[3, tokens]`, if the model has three axes. Its last column goes on for ever.
    whole_runs: list[range] = field(default_factory=list)  # The runs of positions whose tokens all see each other.


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Position p lives in `blocks[p // block_size]`."""

    start: int
    length: int
    blocks: list[int]
    adapter: int = 0
    images: SpanImages | None = None


class BlockCopy(NamedTuple):
    """A copy of the first `length` slots of a block that is only partly shared."""

    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Step:
    """The work of one step.

    A back end behaves as if each layer wrote the spans' keys and values, then made the copies in order, and then
    attended. That order lets a sequence share a prefix that another one computes in the very same step.
    """

    # The spans' tokens, end to end. If the back end runs ahead, `~row` stands for the last token sampled in that row.
    tokens: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # Spans that share a prefix are neighbours.
    copies: list[BlockCopy] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # Indices into `tokens` whose next-token scores are wanted.
    # For each group of layers, each block's page. Without them, a block's pages lie side by side in the blocks' order.
    pages: "list[array[int]] | None" = None
