"""The card keeps float64 as float32, and in lazy mode int64 as int32, while the tensor still names the wide type."""

import torch

from habana_frameworks import environment
from habana_frameworks.card.specification import spec


def narrow_type(dtype):
    """Return the type in which the card keeps this one, or None if it is the same."""
    if dtype is torch.int64:
        has_int64 = environment.get("PT_ENABLE_INT64_SUPPORT", str(not spec.lazy)).lower() in ("1", "true")
        return None if has_int64 else torch.int32
    return torch.float32 if dtype is torch.float64 else None


def narrow(values):
    """Drop the bits that the card would not have kept."""
    if dtype := narrow_type(values.dtype):
        values.copy_(values.to(dtype))


def narrow_upload(values):
    """Narrow values that come from the host, whose integers must fit."""
    if narrow_type(values.dtype) is torch.int32 and not torch.equal(values, values.int().long()):
        raise RuntimeError("Error when trying to cast Long to Int, Input values range exceeds Int range")
    narrow(values)
