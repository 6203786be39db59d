"""AWQ checkpoints in the usual layout. The compressed-tensors library turns them into its own, and unpacks that."""

import re
from typing import Any

from torch import Tensor

from warmbatch_worker.checkpoints.quantized.base import Parts, WeightFormat

_PART = re.compile(r"\.(qweight|qzeros|scales)$")


class AwqFormat(WeightFormat):
    package = "compressed_tensors"

    def __init__(self, described: dict[str, Any]) -> None:
        from compressed_tensors.entrypoints.convert import AutoAWQConverter

        super().__init__(described)
        layout = str(described.get("version") or described.get("format") or "gemm").lower()
        bits = described.get("bits", 4)
        if (bits, layout) != (4, "gemm"):
            raise ValueError(f"it has {bits} bits in the layout {layout}, and only 4 bits in gemm can be read")
        self._converter_for = AutoAWQConverter

    def weight_of(self, key: str) -> str | None:
        return _PART.sub(".weight", key) if _PART.search(key) else None

    def expand(self, name: str, parts: Parts) -> Tensor:
        from compressed_tensors.compressors import PackedQuantizationCompressor

        if "qweight" not in parts and len(parts["scales"].shape) == 1:
            raise ValueError("AWQ has scaled this activation's outputs, and only linear layers can be expanded")
        # The stored zero points count even if the configuration says `zero_point: false`, as in AWQ's own kernels.
        converter = self._converter_for(group_size=len(parts["qweight"]) // len(parts["scales"]))
        stored = {"layer.qweight": parts["qweight"], "layer.qzeros": parts["qzeros"]}
        converted = converter.process(stored | {"layer.scales": parts["scales"].float()})
        (scheme,) = converter.update_config(None).config_groups.values()
        state = {key.removeprefix("layer."): each for key, each in converted.items()}
        weight: Tensor = PackedQuantizationCompressor.decompress(state, scheme)["weight"]
        return weight
