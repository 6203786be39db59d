"""What a step's images change for each of its tokens, as the tensors that a model takes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.checkpoints.composite import image_layout_of
from warmbatch_worker.engines.planned.step import Step


class TokenImages(NamedTuple):
    is_image: Tensor  # [tokens, 1]
    # [depth, tokens, width], and zero for text. The first replace the embeddings, and each further one is added to the
    # output of the next layer.
    features: Tensor | None
    rotary_shifts: Tensor | None  # [3, tokens]

    @classmethod
    def of(cls, step: Step, size: int) -> "TokenImages | None":
        """Return the step's on the host, padded to `size` tokens, or None if it has only text."""
        if not any(span.images for span in step.spans):
            return None
        is_image = torch.zeros(size, 1, dtype=torch.bool)
        features = None
        shifts = None
        start = 0
        for span in step.spans:
            if span.images and (own := span.images.features) is not None:
                features = torch.zeros(len(own), size, own.shape[2]) if features is None else features
                indices = torch.from_numpy(span.images.offsets + start)
                is_image[indices] = True
                features[:, indices] = torch.from_numpy(own)
            if span.images and (own := span.images.rotary_shifts) is not None:
                shifts = np.zeros((3, size), np.int64) if shifts is None else shifts
                shifts[:, start : start + span.length] = own.take(np.arange(span.length), axis=1, mode="clip")
            start += span.length
        return cls(is_image, features, None if shifts is None else torch.from_numpy(shifts))

    def to(self, device: torch.device) -> "TokenImages":
        is_image, *others = self
        return TokenImages(is_image.to(device), *(None if each is None else each.to(device) for each in others))

    def rows(self, indices: Tensor) -> "TokenImages":
        is_image, *others = self
        taken = (None if each is None else each.index_select(1, indices) for each in others)
        return TokenImages(is_image.index_select(0, indices), *taken)

    def embed(self, embeddings: Tensor) -> Tensor:
        """Return the tokens' embeddings, with the features in place of the image tokens'."""
        if self.features is None:
            return embeddings
        return torch.where(self.is_image, self.features[0].to(embeddings.dtype), embeddings)

    def after_layer(self, number: int, hidden: Tensor) -> Tensor:
        """Return a layer's output, with the features added that belong there."""
        if self.features is None or number + 1 >= len(self.features):
            return hidden
        return torch.where(self.is_image, hidden + self.features[number + 1].to(hidden.dtype), hidden)

    def rotary_indices(self, positions: Tensor, axes: Tensor) -> Tensor | None:
        """Return `[tokens, size]`: the position by which each element of a head is rotated, if any differs."""
        if self.rotary_shifts is None:
            return None
        return positions[:, None] + self.rotary_shifts.index_select(0, axes).T


def rotary_axes(config: Any, device: torch.device) -> Tensor:
    """Return which of the three axes rotates each element of a head. It is empty if the model has only one."""
    layout = image_layout_of(config)
    return torch.tensor(layout.rotary_axes if layout else [], dtype=torch.int64, device=device)


class ImageBuffers:
    """Holds each step's `TokenImages` in the same tensors, since a graph reads those that it was recorded with."""

    def __init__(self, images: TokenImages) -> None:
        self.images = images
        self._has_features = False
        self._has_shifts = False

    @classmethod
    def for_model(cls, config: Any, tokens: int, like: Tensor) -> "ImageBuffers | None":
        if (layout := image_layout_of(config)) is None:
            return None
        images = TokenImages(
            is_image=like.new_zeros(tokens, 1, dtype=torch.bool),
            features=like.new_zeros(layout.depth, tokens, config.hidden_size),
            rotary_shifts=like.new_zeros(3, tokens, dtype=torch.int64) if layout.rotary_axes else None,
        )
        return cls(images)

    def write(self, step: Step) -> None:
        is_image, features, shifts = self.images
        new = TokenImages.of(step, len(is_image)) or TokenImages(is_image, None, None)
        if features is not None and new.features is not None:
            is_image.copy_(new.is_image, non_blocking=True)
            features.copy_(new.features, non_blocking=True)
        elif self._has_features:
            is_image.zero_()
        if shifts is not None and new.rotary_shifts is not None:
            shifts.copy_(new.rotary_shifts, non_blocking=True)
        elif shifts is not None and self._has_shifts:
            shifts.zero_()
        self._has_features = new.features is not None
        self._has_shifts = new.rotary_shifts is not None
