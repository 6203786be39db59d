"""Puts texts into packs: end to end without padding, or into a few fixed shapes."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

_SHORTEST = 16
_ROW_DIVISORS = (8, 1)


class TokenizedText(NamedTuple):
    tokens: tuple[int, ...]
    unpooled: int = 0  # How many of the first tokens are a prompt that the pooling leaves out.
    cache_salt: str = ""  # Equal texts are computed once only if this is equal too.
    second_text: int = 0  # How many of the last tokens have the second token type.


class TextGroup(NamedTuple):
    """Texts of one length, which go through attention in one call."""

    rows: int
    length: int


class Pack(NamedTuple):
    """The texts that one device encodes at once."""

    texts: list[TokenizedText]  # Longest first.
    shape: TextGroup | None = None  # What it is padded to.

    @property
    def groups(self) -> list[TextGroup]:
        if self.shape:
            return [self.shape]
        return [TextGroup(len(list(run)), length) for length, run in groupby(len(text.tokens) for text in self.texts)]

    @property
    def size(self) -> int:
        return sum(rows * length for rows, length in self.groups)


class Packer:
    def __init__(self, context: int, max_rows: int, max_tokens: int, is_static: bool) -> None:
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self.shapes = sorted(set(self._shapes(context)), key=lambda shape: shape[::-1]) if is_static else []

    def pack(self, waiting: Iterator[TokenizedText]) -> Pack:
        """Return a pack of the first texts that wait. Within a shard the longest come first."""
        texts = [next(waiting)]
        tokens = len(texts[0].tokens)
        shapes = [shape for shape in self.shapes if shape.length >= tokens]
        shapes = [shape for shape in shapes if shape.length == shapes[0].length]
        for text in waiting:
            tokens += len(text.tokens)
            if shapes:
                is_full = len(texts) == shapes[-1].rows or len(text.tokens) > shapes[0].length
            else:
                is_full = len(texts) == self._max_rows or tokens > self._max_tokens
            if is_full:
                break
            texts.append(text)
        return Pack(texts, next((shape for shape in shapes if shape.rows >= len(texts)), None))

    def _shapes(self, context: int) -> Iterator[TextGroup]:
        length = _SHORTEST
        while True:
            rows = min(self._max_rows, self._max_tokens // min(length, context))
            yield from (TextGroup(max(1, rows // divisor), min(length, context)) for divisor in _ROW_DIVISORS)
            if length >= context:
                return
            length = length * 4 // 3 if length % 3 == 0 else length * 3 // 2
