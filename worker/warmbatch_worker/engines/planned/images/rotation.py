"""The positions of a model that rotates by time, row and column."""

import numpy as np

from warmbatch_worker.engines.planned.layout import Integers
from warmbatch_worker.engines.planned.step import Span
from warmbatch_worker.engines.prompt_images import PromptImage


def rotary_shifts(images: list[PromptImage], span: Span) -> Integers:
    """Return `[3, tokens + 1]`: what is added to each of a span's positions, and to the one after it.

    All tokens of an image are at one time, and the text after it goes on from the image's longer side.
    """
    shifts = np.zeros((3, span.length + 1), np.int64)
    for image in images:
        assert image.grid
        count = len(image.positions)
        first = image.positions[0] - span.start
        shifts[:, max(0, first + count) :] += max(image.grid) - count
        if -count < first <= span.length:
            own = np.arange(max(0, -first), min(count, span.length + 1 - first))
            rows, columns = np.divmod(own, image.grid[1])
            times = np.zeros_like(own)
            shifts[:, first + own] += np.stack([times, rows, columns]) - own
    return shifts
