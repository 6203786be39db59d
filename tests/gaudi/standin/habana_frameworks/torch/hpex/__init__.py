"""Importing it defines the fused operators in `torch.ops.hpu`."""

from habana_frameworks.torch.hpex import attention, experts, four_bit, fp8, normalization, rotary  # noqa: F401
