"""Checkpoints whose `quant_method` is fp8: DeepSeek's and Qwen's blocks, and Mistral's and AutoFP8's single scales."""

import re
from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.checkpoints.quantized.base import (
    InputScheme,
    LayerScheme,
    Parts,
    WeightFormat,
    scales_by_row,
    short_name,
)

_BESIDE_A_WEIGHT = re.compile(r"\.(weight_scale|input_scale|activation_scale)$")
_AFTER_ITS_NAME = re.compile(r"_(scale_inv|activation_scale)$")  # Stacked experts are not called `weight`.


class Fp8Format(WeightFormat):
    """Despite its name, a `scale_inv` multiplies the stored values like any other scale."""

    def __init__(self, described: dict[str, Any]) -> None:
        super().__init__(described)
        self._block = None
        if block := described.get("weight_block_size"):
            if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
                raise ValueError(f"its weight_block_size is {block}, and not two sizes")
            self._block = block[0], block[1]
        activations = described.get("activation_scheme", "dynamic")
        if activations not in ("dynamic", "static"):
            raise ValueError(f"its activation_scheme is {activations}, and not dynamic or static")
        self._is_static = activations == "static"
        excluded = described.get("modules_to_not_convert") or described.get("ignored_layers") or ()
        self._excluded = [f".{short_name(name)}." for name in excluded]

    def weight_of(self, key: str) -> str | None:
        if _BESIDE_A_WEIGHT.search(key):
            return _BESIDE_A_WEIGHT.sub(".weight", key)
        return _AFTER_ITS_NAME.sub("", key) if _AFTER_ITS_NAME.search(key) else None

    def expand(self, name: str, parts: Parts) -> Tensor:
        weight = parts[name.rpartition(".")[2]]
        scales = self._scales(weight, parts)
        values = weight.float()
        for group, columns in enumerate(values.split(self._block[1] if self._block else weight.shape[-1], -1)):
            columns.mul_(scales[..., group, None])
        return values

    def scheme(self, layer: str) -> LayerScheme:
        if self._is_static and self._block:
            return LayerScheme()
        group_size = self._block[1] if self._block else None
        inputs = InputScheme(is_fp8=True, is_static=self._is_static, group_size=group_size)
        return LayerScheme(inputs=inputs, has_fp8_product=True)

    def is_excluded(self, layer: str) -> bool:
        return any(name in f".{layer}." for name in self._excluded)

    def weight_scales(self, layer: str, parts: Parts) -> Tensor:
        return self._scales(parts["weight"], parts)

    def _scales(self, weight: Tensor, parts: Parts) -> Tensor:
        if weight.dtype != torch.float8_e4m3fn:
            raise ValueError(f"it is in {weight.dtype}, and not in FP8 (E4M3)")
        inverses = [each for part, each in parts.items() if part.endswith("_scale_inv")]
        return scales_by_row(inverses[0] if inverses else parts["weight_scale"], weight, self._block)
