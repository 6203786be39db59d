"""The small, fixed set of shapes that every batch is padded to. On Gaudi each one costs a compilation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_SHORTEST_PROMPT = 64
_SHORTEST_ROUND = 128
_SHORTEST_ANSWER = 64


class Shape(NamedTuple):
    rows: int
    prompt: int
    answer: int

    def holds(self, prompt: int, answer: int) -> bool:
        return prompt <= self.prompt and answer <= self.answer


@dataclass(frozen=True)
class Bounds:
    longest_prompt: int
    longest_answer: int
    positions: int | None  # What a prompt and its answer must fit in together, padding included.
    is_resumable: bool  # Whether an answer can go on in a later batch, as part of its prompt.
    most_rows: int
    prompt_budget: int  # For a whole batch, like the next.
    cache_tokens: int
    row_divisors: tuple[int, ...]  # Of the largest batch; they give the smaller ones.


def fixed_shapes(bounds: Bounds) -> list[Shape]:
    """Smallest first."""
    shapes = set()
    for prompt, is_rare in _prompt_lengths(bounds):
        room = min(bounds.longest_answer, bounds.positions - prompt if bounds.positions else bounds.longest_answer)
        for answer in _answer_lengths(prompt, room, bounds.is_resumable):
            most = min(bounds.most_rows, bounds.prompt_budget // prompt, bounds.cache_tokens // (prompt + answer))
            divisors = bounds.row_divisors[-1:] if is_rare else bounds.row_divisors
            shapes |= {Shape(max(1, most // divisor), prompt, answer) for divisor in divisors}
    return sorted(shapes, key=lambda shape: (shape.prompt, shape.answer, shape.rows))


def _prompt_lengths(bounds: Bounds) -> Iterator[tuple[int, bool]]:
    """They double, and then close in on the last position."""
    longest, positions = bounds.longest_prompt, bounds.positions
    length = min(_SHORTEST_PROMPT, longest, max(1, (positions or 2 * longest) // 2))
    yield length, False
    while length < longest:
        is_rare = positions is not None and 2 * length >= positions
        length = min(longest, positions - max(1, (positions - length) // 8) if positions and is_rare else 2 * length)
        yield length, is_rare


def _answer_lengths(prompt: int, room: int, is_resumable: bool) -> Iterator[int]:
    if is_resumable:
        yield min(room, max(_SHORTEST_ROUND, prompt))  # So an answer's tokens are read again about twice.
        return
    length = _SHORTEST_ANSWER
    while length < room:
        yield length
        length *= 4
    yield room
