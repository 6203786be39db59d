"""The small, fixed set of shapes that every batch is padded to. On Gaudi each one costs a compilation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_SHORTEST_PROMPT = 64
_SHORTEST_RESUMABLE_ANSWER = 128
_SHORTEST_ANSWER = 64


class BatchShape(NamedTuple):
    rows: int
    prompt: int
    answer: int

    def holds(self, prompt: int, answer: int) -> bool:
        return prompt <= self.prompt and answer <= self.answer


class ShapeMemory(Protocol):
    """The memory of a device on which every shape's graphs keep their tensors."""

    def most_rows(self, prompt: int, answer: int) -> int:
        """Return how many rows of these lengths can run at once."""

    def holds(self, shapes: set[BatchShape]) -> bool:
        """Return whether what these shapes keep fits together."""


@dataclass(frozen=True)
class ShapeLimits:
    longest_prompt: int
    longest_answer: int
    positions: int | None  # What a prompt and its answer must fit in together, padding included.
    is_resumable: bool  # Whether an answer can go on in a later batch, as part of its prompt.
    max_rows: int
    prompt_budget: int  # The most prompt tokens in a batch.
    cache_tokens: int  # The most tokens in a batch's KV cache.
    row_divisors: tuple[int, ...]  # The largest batch is divided by each to give the smaller ones.
    memory: ShapeMemory | None = None


def fixed_shapes(limits: ShapeLimits) -> list[BatchShape]:
    """Return the shapes that fit within the limits, smallest first."""
    tokens_each = limits.cache_tokens
    while True:
        shapes = set(_shapes(limits, tokens_each))
        if not limits.memory or limits.memory.holds(shapes) or not tokens_each:
            return sorted(shapes, key=lambda shape: (shape.prompt, shape.answer, shape.rows))
        tokens_each = tokens_each * 7 // 8


def _shapes(limits: ShapeLimits, cache_tokens: int) -> Iterator[BatchShape]:
    for prompt, is_rare in _prompt_lengths(limits):
        for answer in _answer_lengths(prompt, limits):
            most = min(limits.max_rows, limits.prompt_budget // prompt, cache_tokens // (prompt + answer))
            if limits.memory:
                most = min(most, limits.memory.most_rows(prompt, answer))
            divisors = limits.row_divisors[-1:] if is_rare else limits.row_divisors
            yield from (BatchShape(max(1, most // divisor), prompt, answer) for divisor in divisors)


def _prompt_lengths(limits: ShapeLimits) -> Iterator[tuple[int, bool]]:
    """Yield each padded prompt length, and whether it is rare. They double, and then close in on the last position."""
    longest = limits.longest_prompt
    positions = limits.positions
    length = min(_SHORTEST_PROMPT, longest, max(1, (positions or 2 * longest) // 2))
    yield length, False
    while length < longest:
        is_rare = positions is not None and 2 * length >= positions
        if positions and is_rare:
            length = min(longest, positions - max(1, (positions - length) // 8))
        else:
            length = min(longest, 2 * length)
        yield length, is_rare


def _answer_lengths(prompt: int, limits: ShapeLimits) -> Iterator[int]:
    room = min(limits.longest_answer, limits.positions - prompt if limits.positions else limits.longest_answer)
    if limits.is_resumable:
        # As long as the prompt, so that an answer's tokens are read again only about twice.
        yield min(room, max(_SHORTEST_RESUMABLE_ANSWER, min(prompt, limits.longest_prompt + 1 - prompt)))
        return
    length = _SHORTEST_ANSWER
    while length < room:
        yield length
        length *= 4
    yield room
