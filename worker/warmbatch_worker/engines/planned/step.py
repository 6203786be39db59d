"""One pass through the model, as plain data that any attention can run."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Position p lives in `blocks[p // block_size]`."""

    start: int
    length: int
    blocks: list[int]
    adapter: int = 0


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
