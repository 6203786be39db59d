"""The images in a sequence's prompt, and what they change about its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

FIRST_IMAGE_KEY = 2**32  # No token has an id from here on.


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptImage:
    digest: str
    positions: list[int]  # Of the tokens that its features take the place of.
    grid: tuple[int, int] | None  # How many rows and columns those tokens make, if the model rotates by them.
    picture: Callable[[], Any]  # Decodes it into an upright Pillow image.
    pixels: Callable[[], dict[str, Any]]  # Returns what the model's vision encoder takes.


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptImages:
    """The samples of one prompt share this."""

    images: list[PromptImage]
    prompt: list[int]
    short_prompt: list[int]  # It has one placeholder for each image, as the chat template wrote it.
    is_bidirectional: bool

    @cached_property
    def prefix_key(self) -> list[int]:
        """The prompt with each image's digest for its first token, so that different images share no prefix."""
        key = list(self.prompt)
        for image in self.images:
            key[image.positions[0]] = FIRST_IMAGE_KEY + int(image.digest, 16)
        return key

    @cached_property
    def whole_runs(self) -> list[range]:
        """The runs of positions whose tokens all see each other, and so must be computed in one step."""
        runs: list[range] = []
        for image in self.images if self.is_bidirectional else ():
            for position in image.positions:
                start = runs.pop().start if runs and runs[-1].stop == position else position
                runs.append(range(start, position + 1))
        return runs

    def last_break(self, end: int) -> int:
        """Return the last position up to `end` before which a step may stop."""
        return next((run.start for run in self.whole_runs if end in run), end)
