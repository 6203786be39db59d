"""Runs a model's vision encoder, and gives each span of a step its part of the result."""

from bisect import bisect_left
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.images.rotation import rotary_shifts
from warmbatch_worker.engines.planned.scheduler import SchedulerOutput
from warmbatch_worker.engines.planned.step import Span, SpanImages
from warmbatch_worker.engines.prompt_images import PromptImage, PromptImages

_KEPT_BYTES = 2**28  # Rows about one image are neighbours, so only recent features are worth keeping.
_PREPARED_AT_ONCE = 4

_Key = tuple[str, str]  # A cache salt and a digest.


class ImageEncoder:
    def __init__(self) -> None:
        self.model: Any = None  # The composite model, of which only `get_image_features` is called.
        self._features: OrderedDict[_Key, Tensor] = OrderedDict()  # The least recently used come first.

    def clear(self) -> None:
        self._features.clear()

    def attach(self, scheduled: SchedulerOutput) -> None:
        """Give each span of a sequence with images what they change about it."""
        spans = scheduled.step.spans
        owners = [
            (at, sequence.params.cache_salt, sequence.images)
            for at, sequence in enumerate(scheduled.span_owners)
            if sequence.images
        ]
        wanted = {
            (salt, image.digest): image
            for at, salt, images in owners
            for image in images.images
            if _in_span(image, spans[at])
        }
        self._encode_missing(wanted)
        for at, salt, images in owners:
            spans[at] = spans[at]._replace(images=self._span_images(spans[at], salt, images))
        if wanted:
            self._evict(keep=len(wanted))

    def _encode_missing(self, wanted: dict[_Key, PromptImage]) -> None:
        if missing := [key for key in wanted if key not in self._features]:
            with ThreadPoolExecutor(_PREPARED_AT_ONCE) as pool:
                for start in range(0, len(missing), _PREPARED_AT_ONCE):
                    keys = missing[start : start + _PREPARED_AT_ONCE]
                    for key, pixels in zip(keys, pool.map(lambda key: wanted[key].pixels(), keys), strict=True):
                        self._features[key] = self._encode(pixels)
        for key in wanted:
            self._features.move_to_end(key)

    def _encode(self, pixels: dict[str, Tensor]) -> Tensor:
        """Return `[depth, tokens, width]` on the host. One image goes at a time, so no other changes its bits."""
        like = next(self.model.parameters())
        inputs = {name: each.to(like if each.is_floating_point() else like.device) for name, each in pixels.items()}
        output = self.model.get_image_features(**inputs)
        # Transformers 4 returns the features themselves.
        parts = [getattr(output, "pooler_output", output), *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat([each.flatten(0, -2) for each in part]) for part in parts]).cpu()

    def _span_images(self, span: Span, salt: str, images: PromptImages) -> SpanImages | None:
        offsets: list[int] = []
        features = []
        for image in images.images:
            if here := _in_span(image, span):
                offsets += image.positions[here.start : here.stop]
                features.append(self._features[salt, image.digest][:, here.start : here.stop])
        shifts = rotary_shifts(images.images, span) if images.images[0].grid else None
        if not features:
            return None if shifts is None else SpanImages(rotary_shifts=shifts)
        return SpanImages(
            offsets=np.array(offsets) - span.start,
            features=torch.cat(features, 1).float().numpy(),  # A tensor could not be sent to the other ranks.
            rotary_shifts=shifts,
            whole_runs=images.whole_runs,
        )

    def _evict(self, keep: int) -> None:
        size = sum(features.nbytes for features in self._features.values())
        while size > _KEPT_BYTES and len(self._features) > keep:
            size -= self._features.popitem(last=False)[1].nbytes


def _in_span(image: PromptImage, span: Span) -> range:
    """Return which of the image's tokens the span has."""
    return range(bisect_left(image.positions, span.start), bisect_left(image.positions, span.start + span.length))
