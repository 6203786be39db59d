"""What every format of quantized checkpoint can tell about its layers and tensors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

# The tensors that stand for one weight, by the last part of their names, such as `weight` and `weight_scale`.
Parts = Mapping[str, Tensor]

_PREFIXES = re.compile(r"^((model|language_model|text_model)\.)+")


@dataclass(frozen=True, kw_only=True)
class InputScheme:
    """How a layer's inputs are rounded to 8 bits."""

    is_fp8: bool  # Otherwise they are integers.
    is_static: bool = False  # Whether the checkpoint has the scale. Otherwise each token gets its own.
    is_symmetric: bool = True
    group_size: int | None = None  # If it is set, so many of a token's values share a scale.


@dataclass(frozen=True, kw_only=True)
class LayerScheme:
    inputs: InputScheme | None = None
    has_fp8_product: bool = False  # Whether weights and inputs are both in FP8, with scales for the same groups.
    has_int8_product: bool = False  # Whether both are symmetric int8, with a scale for each output and each token.


class WeightFormat(ABC):
    """Its methods raise `ValueError` for what they cannot read."""

    package: ClassVar[str | None] = None  # The library that it needs beside transformers.

    def __init__(self, described: dict[str, Any]) -> None:
        """`described` is the configuration's `quantization_config`."""
        self._described = described

    @abstractmethod
    def weight_of(self, key: str) -> str | None:
        """Return the name of the weight that a scale, a zero point or a packed tensor belongs to."""

    @abstractmethod
    def expand(self, name: str, parts: Parts) -> Tensor:
        """Return the values that the weight with that name stands for."""

    def scheme(self, layer: str) -> LayerScheme:
        """Return how a linear layer runs, given that it is quantized."""
        return LayerScheme()

    def is_excluded(self, layer: str) -> bool:
        """Return whether the configuration says that a linear layer is not quantized."""
        return False

    def weight_scales(self, layer: str, parts: Parts) -> Tensor:
        """Return the weight's scales as `[outputs, groups of inputs]`, for a layer that has an 8-bit product."""
        raise NotImplementedError

    def has_int8_products(self) -> bool:
        """Return whether any layer has an int8 product."""
        return False

    def rounds_expanded_inputs(self) -> bool:
        """Return whether the format's library still rounds any layer's inputs where it has expanded the weights."""
        return False

    def rounding_we_lack(self) -> str | None:
        """Return any rounding of activations that the checkpoint asks for and `InputScheme` cannot express."""
        return None


def short_name(name: str) -> str:
    """Return a name without its prefixes, which differ between a model, its checkpoint and a composite model."""
    return _PREFIXES.sub("", name)


def scales_by_row(scales: Tensor, weight: Tensor, block: tuple[int, int] | None) -> Tensor:
    """Return an FP8 weight's scales as `[..., outputs, groups of inputs]`, be they per tensor, channel or block."""
    *experts, outputs, inputs = weight.shape
    if scales.dtype == torch.uint8:  # These are exponents.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()
    height, width = block or (1, inputs)
    grid = (*experts, -(-outputs // height), -(-inputs // width))
    if scales.numel() == torch.Size(experts).numel():
        return scales.reshape(*experts, 1, 1).expand(*experts, outputs, grid[-1])
    if scales.shape != grid and (block or scales.shape != grid[:-1]):
        raise ValueError(f"its scales have the shape {list(scales.shape)}, and not {list(grid)}")
    return scales.reshape(grid).repeat_interleave(height, -2)[..., :outputs, :]
