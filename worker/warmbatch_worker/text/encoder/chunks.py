"""Splits a long text into chunks, at the largest boundary that fits: paragraphs, lines, sentences or words."""

from collections.abc import Callable, Iterator

from semantic_text_splitter import TextSplitter

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.text.tokenizing import max_characters

# For each token by which a chunk moves on. It keeps a text's chunks, which are in memory together, to some thousands.
_MAX_CHARACTERS_PER_STEP = 50_000
_WINDOW_CHARACTERS_PER_TOKEN = 32


def split_text(text: str, *, count_tokens: Callable[[str], int], capacity: int, overlap: int) -> Iterator[str]:
    """Yield chunks of at most `capacity` tokens, which leave out nothing but the whitespace between them.

    The splitter gets a window of the text at a time, because its time grows with the square of a paragraph's length.
    """
    if len(text) > (longest := _MAX_CHARACTERS_PER_STEP * (capacity - overlap)):
        raise BadRequest(
            f"The text has {len(text):,} characters, and chunks of this size are made of at most {longest:,}; split it "
            "into several rows, or raise --chunk-tokens.",
            "input",
            "context_length_exceeded",
        )
    splitter = TextSplitter.from_callback(count_tokens, capacity, overlap)
    start = covered = 0
    size = _WINDOW_CHARACTERS_PER_TOKEN * capacity
    while start < len(text):
        chunks = [(start + offset, chunk) for offset, chunk in splitter.chunk_indices(text[start : start + size])]
        moves_on = len(chunks) > 1 and chunks[-1][0] > start
        if start + size >= len(text) or (not moves_on and size >= max_characters(capacity)):
            start += size
        elif not moves_on:
            size *= 2
            continue
        else:  # The window's end may have cut the last chunk short, so the next window begins with it.
            start, _ = chunks.pop()
        for offset, chunk in chunks:
            if offset + len(chunk) > covered:  # Otherwise it only repeats the end of the chunk before.
                covered = offset + len(chunk)
                yield chunk
