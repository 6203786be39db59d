"""AWQ checkpoints in the usual layout. The compressed-tensors library unpacks them, and needs no kernels for it."""

import re
from typing import Any

from torch import Tensor

from warmbatch_worker.checkpoints.quantized.base import Parts, WeightFormat

_BITS = 4
_PART = re.compile(r"\.(qweight|qzeros|scales)$")


class AwqFormat(WeightFormat):
    package = "compressed_tensors"

    def __init__(self, described: dict[str, Any]) -> None:
        super().__init__(described)
        layout = str(described.get("version") or described.get("format") or "gemm").lower()
        bits = described.get("bits", _BITS)
        if (bits, layout) != (_BITS, "gemm"):
            raise ValueError(f"it has {bits} bits in the layout {layout}, and only 4 bits in gemm can be read")

    def weight_of(self, key: str) -> str | None:
        return _PART.sub(".weight", key) if _PART.search(key) else None

    def expand(self, name: str, parts: Parts) -> Tensor:
        from compressed_tensors.entrypoints.convert import AutoAWQConverter

        scales = parts["scales"]  # [groups of inputs, outputs]
        if scales.ndim == 1:
            raise ValueError("AWQ has scaled this activation's outputs, and only linear layers can be expanded")
        # The stored zero points count even if the configuration says `zero_point: false`, as in AWQ's own kernels.
        unpacked = AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], _BITS)
        values, zero_points = (each & (2**_BITS - 1) for each in AutoAWQConverter.reverse_awq_order(*unpacked, _BITS))
        steps: Tensor = values.view(len(scales), -1, scales.shape[1]) - zero_points[:, None]
        return steps.permute(2, 0, 1).contiguous().float().mul_(scales.T[:, :, None]).flatten(1)
