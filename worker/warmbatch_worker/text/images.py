"""Gives each image of a prompt its tokens, as the model's own processor does."""

import io
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps

from warmbatch_worker.engines.prompt_images import PromptImage, PromptImages
from warmbatch_worker.errors import BadRequest, Refused, first_line
from warmbatch_worker.request import Image

_NO_IMAGES = "The model takes no images; use a vision-language model for this row."
_SIZES_KEPT = 1024
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class ImageFacts(NamedTuple):
    """What must be known of a model for images."""

    load_processor: Callable[[], Any]
    token: int  # The id of the tokens that an image's features take the place of.
    is_bidirectional: bool = False
    has_grid: bool = False  # Whether the model rotates by an image's rows and columns.
    obstacle: str | None = None  # Why this worker cannot show it any, if it cannot.


class _Expansion(NamedTuple):
    """What an image of one size becomes."""

    text: str
    features: int
    grid: tuple[int, int] | None


class ImagePrompts:
    def __init__(self, facts: ImageFacts | None) -> None:
        """A model for text alone has no facts."""
        self._given_facts = facts
        self._obstacle = facts.obstacle if facts else _NO_IMAGES
        self._loading = threading.Lock()
        self._loaded: Any = None
        self._expansion = lru_cache(_SIZES_KEPT)(self._expand_blank)

    def check_takes_images(self) -> None:
        """Load the processor, which a job of text alone does not need, or raise `BadRequest`."""
        with self._loading:
            if not self._obstacle and self._loaded is None:
                try:
                    self._loaded = self._facts.load_processor()
                except Refused as error:
                    self._obstacle = str(error)
        if self._obstacle:
            raise BadRequest(self._obstacle, "messages", "unsupported_value")

    def expand(self, text: str, images: list[Image]) -> str:
        """Replace each placeholder that the chat template has written with all the tokens of its image."""
        first, *others = text.split(self._placeholder)
        if len(others) != len(images):
            message = (
                f"The model's chat template has a place for {len(others)} of the row's {len(images)} images; put "
                "them in a user's message."
            )
            raise BadRequest(message, "messages", "unsupported_value")
        expansions = (self._expansion(image.width, image.height).text for image in images)
        return first + "".join(expansion + other for expansion, other in zip(expansions, others, strict=True))

    def locate(self, images: list[Image], prompt: list[int], short_prompt: list[int]) -> PromptImages:
        """Find each image's tokens in the prompt."""
        expansions = [self._expansion(image.width, image.height) for image in images]
        ends = np.cumsum([expansion.features for expansion in expansions])
        positions = np.flatnonzero(np.array(prompt) == self._facts.token)
        assert len(positions) == ends[-1]
        located = [
            PromptImage(
                digest=image.digest,
                positions=own.tolist(),
                grid=expansion.grid,
                picture=partial(_decode, image.data),
                pixels=partial(self._pixels, image.data),
            )
            for image, expansion, own in zip(images, expansions, np.split(positions, ends[:-1]), strict=True)
        ]
        return PromptImages(
            images=located, prompt=prompt, short_prompt=short_prompt, is_bidirectional=self._facts.is_bidirectional
        )

    @property
    def _facts(self) -> ImageFacts:
        assert self._given_facts
        return self._given_facts

    @property
    def _placeholder(self) -> str:
        # Gemma's template writes the token that begins an image.
        return str(getattr(self._loaded, "boi_token", self._loaded.image_token))

    def _process(self, picture: PIL.Image.Image) -> dict[str, Any]:
        options = {"add_special_tokens": False, "do_convert_rgb": True, "return_tensors": "pt"}
        return dict(self._loaded(text=[self._placeholder], images=[[picture]], **options))

    def _pixels(self, data: bytes) -> dict[str, Any]:
        return {name: value for name, value in self._process(_decode(data)).items() if name not in _TEXT_INPUTS}

    def _expand_blank(self, width: int, height: int) -> _Expansion:
        """An image's tokens depend only on its size, so its pixels need not be held while the row waits."""
        try:
            inputs = self._process(PIL.Image.new("RGB", (width, height)))
        except Exception as error:  # Each model's processor has limits and errors of its own.
            message = f"The model cannot take an image of {width} by {height} pixels ({first_line(error)}); resize it."
            raise BadRequest(message, "messages", "invalid_image") from error
        tokens = inputs["input_ids"][0].tolist()
        grid = None
        if self._facts.has_grid:
            _, rows, columns = (inputs["image_grid_thw"][0] // self._loaded.image_processor.merge_size).tolist()
            grid = rows, columns
        text = self._loaded.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return _Expansion(text, tokens.count(self._facts.token), grid)


def _decode(data: bytes) -> PIL.Image.Image:
    return PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
