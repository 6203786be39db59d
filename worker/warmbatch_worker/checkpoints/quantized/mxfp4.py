"""The experts of gpt-oss, in 4-bit floats with a power of two for each 32 of them. Transformers unpacks them."""

import re

import torch
import transformers
from torch import Tensor

from warmbatch_worker.checkpoints.quantized.base import Parts, WeightFormat

_PART = re.compile(r"_(blocks|scales)$")


class Mxfp4Format(WeightFormat):
    def weight_of(self, key: str) -> str | None:
        return _PART.sub("", key) if _PART.search(key) else None

    def expand(self, name: str, parts: Parts) -> Tensor:
        """Return `[experts, inputs, outputs]` in bfloat16, which holds every such value exactly."""
        own = name.rpartition(".")[2]
        # The library's working memory is several times its result's, so it gets one expert at a time.
        pairs = zip(parts[f"{own}_blocks"].split(1), parts[f"{own}_scales"].split(1), strict=True)
        return torch.cat([_unpacked(blocks, scales) for blocks, scales in pairs]).contiguous()


def _unpacked(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values: Tensor = convert_moe_packed_tensors(blocks, scales).cpu()
    return values.mT if transformers.__version__.startswith("4.55.") else values  # Later releases transpose them.
