"""The part of a row that says how the planned engine shows images to a model type."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class VisionSupport:
    """Its `get_image_features` turns one image into vectors, which take the place of the image tokens' embeddings."""

    processor: str  # The name of transformers' class that prepares its images.
    # If it rotates by time, row and column: how a head's frequencies are divided among those three axes.
    three_axes: Literal["sections", "interleaved"] | None = None
    is_bidirectional: bool = False  # Each token of an image sees the whole image, and not only what comes before it.
