"""The fixed shapes of prefill passes and decode steps. Each one costs a compilation."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

_PREFILL_STEP = 128
_DECODE_STEP = 256  # For the most rows. Fewer rows read less padding, so they take longer steps.
_FEWEST_ROWS = 16  # Below this, reading the weights is nearly all of a step.
_ANSWER_ROOM = 256  # A slot is chosen to hold this much of an answer. A row that outgrows it moves to a longer one.


class CacheLayout(NamedTuple):
    """One way to divide the cache into slots of equal length."""

    slots: int
    length: int


class DecodeShape(NamedTuple):
    """A decode step computes the first `rows` slots, and reads the first `bucket` tokens of each."""

    slot_length: int
    rows: int
    bucket: int


@dataclass(frozen=True, kw_only=True)
class SlotLimits:
    longest_row: int  # A prompt together with its answer.
    max_rows: int
    prefill_tokens: int  # The most tokens in a prefill pass of several prompts.
    cache_tokens: int  # At least `longest_row`.
    bucket_size: int | None = None


class SlotShapes:
    def __init__(self, limits: SlotLimits) -> None:
        self.limits = limits
        self.layouts = _layouts(limits)
        self.cache_tokens = max(layout.slots * layout.length for layout in self.layouts)
        self.prefill_lengths = _lengths(_PREFILL_STEP, max(limits.longest_row, limits.prefill_tokens))
        self.decode_shapes: list[DecodeShape] = []
        shortest_row = 0
        for layout in self.layouts:
            for rows in _row_counts(layout, limits.max_rows):
                buckets = [bucket for bucket in _buckets(layout, rows, limits) if bucket > shortest_row]
                self.decode_shapes += [DecodeShape(layout.length, rows, bucket) for bucket in buckets]
            shortest_row = layout.length - _ANSWER_ROOM

    def layout_for(self, tokens: int, remaining: int) -> CacheLayout:
        """Return the layout for a row that has this many tokens, and may generate `remaining` more."""
        needed = tokens + min(remaining, _ANSWER_ROOM) - 1  # The last token is never read.
        return next((layout for layout in self.layouts if layout.length >= needed), self.layouts[-1])

    def prefill_length(self, tokens: int) -> int:
        return self.prefill_lengths[bisect_left(self.prefill_lengths, tokens)]

    def decode_shape(self, layout: CacheLayout, rows: int, tokens: int) -> DecodeShape:
        """Return the smallest shape for that many rows, the longest of which has that many tokens."""
        return next(
            shape
            for shape in self.decode_shapes
            if shape.slot_length == layout.length and shape.rows >= rows and shape.bucket >= tokens
        )


def _lengths(step: int, longest: int) -> list[int]:
    """Return multiples of `step`, and then `longest`. From three steps on, the next one adds at most a third."""
    multiples = {1, 2, 3} | {first << power for first in (4, 5, 6) for power in range(longest.bit_length())}
    return [*sorted(step * multiple for multiple in multiples if step * multiple < longest), longest]


def _layouts(limits: SlotLimits) -> list[CacheLayout]:
    """Return the layouts, shortest slots first. The first has the longest slots that leave room for all rows."""
    lengths = _lengths(_DECODE_STEP, limits.longest_row)
    roomy = [length for length in lengths if limits.cache_tokens // length >= limits.max_rows]
    chosen = roomy[-1:] or lengths[:1]
    for length in lengths:
        if length > chosen[-1] and (2 * length >= 3 * chosen[-1] or length == limits.longest_row):
            chosen.append(length)
    return [CacheLayout(min(limits.max_rows, limits.cache_tokens // length), length) for length in chosen]


def _row_counts(layout: CacheLayout, max_rows: int) -> list[int]:
    """Return a layout's numbers of rows. Layouts share the smaller ones, since each is a shape for the sampler too."""
    counts = [max_rows // 2, max_rows // 4]
    while counts[-1] // 4 >= _FEWEST_ROWS:
        counts.append(counts[-1] // 4)
    return [*sorted({count for count in counts if 0 < count < layout.slots}), layout.slots]


def _buckets(layout: CacheLayout, rows: int, limits: SlotLimits) -> list[int]:
    if limits.bucket_size:
        return [*range(limits.bucket_size, layout.length, limits.bucket_size), layout.length]
    return _lengths(_DECODE_STEP * (layout.slots // rows), layout.length)
