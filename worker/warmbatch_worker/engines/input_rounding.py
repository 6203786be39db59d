"""Rounds a linear layer's inputs to 8 bits as a quantized checkpoint says. No token's rounding depends on another's."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from warmbatch_worker.checkpoints.quantized.base import InputScheme, Parts
from warmbatch_worker.engines.scaled_linear import FP8, LARGEST_FP8

SMALLEST_SCALE = 1e-20  # A token that has only zeros gets this one.


def scales_for_fp8(values: Tensor, largest_fp8: float) -> Tensor:
    """Return the scale at which each vector along the last dimension fills the range."""
    return (values.abs().amax(-1, keepdim=True).float() / largest_fp8).clamp(min=SMALLEST_SCALE)


class InputRounding(nn.Module):
    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(self, scheme: InputScheme, parts: Parts, largest_fp8: float = LARGEST_FP8) -> None:
        """`largest_fp8` is where the device's range ends. The scales grow by as much as that is below FP8's own."""
        super().__init__()
        self.scheme = scheme
        self.largest_fp8 = largest_fp8
        scale = zero_point = None
        if scheme.is_static:
            scale = parts["activation_scale" if "activation_scale" in parts else "input_scale"].float().reshape(())
            if not (scale.isfinite() and scale > 0):
                raise ValueError(f"its inputs' scale is {scale.item()}")
            if scheme.is_fp8:
                scale = scale * (LARGEST_FP8 / largest_fp8)
            if not scheme.is_symmetric:
                zero_point = parts["input_zero_point"].float().reshape(())
        self.identity = scheme, scale is not None and scale.item()  # Layers that have the same one round alike.
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)

    def forward(self, states: Tensor) -> Tensor:
        """Return the values that the rounded inputs stand for."""
        groups = self._groups(states)
        if self.scheme.is_fp8:
            scales = self.fp8_scales(groups)
            rounded = self._to_fp8(groups, scales).float() * scales
        else:
            scales, zero_points = self._integer_scales(groups)
            rounded = ((groups / scales + zero_points).clamp(-128, 127).round() - zero_points) * scales
        return rounded.flatten(-2)[..., : states.shape[-1]].to(states.dtype)

    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return `[tokens, inputs]` in FP8, and their scales. The scheme must have no groups."""
        scales = self.fp8_scales(states)
        return self._to_fp8(states.float(), scales), scales

    def fp8_scales(self, values: Tensor) -> Tensor:
        """Return the checkpoint's scale, or else one for each vector along the last dimension."""
        if self.scale is not None:
            return self.scale.to(values.device)  # An offloaded model is never moved as a whole.
        return scales_for_fp8(values, self.largest_fp8)

    def _to_fp8(self, values: Tensor, scales: Tensor) -> Tensor:
        return (values / scales).clamp(-self.largest_fp8, self.largest_fp8).to(FP8)

    def _integer_scales(self, groups: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the scales, and the integers that stand for zero."""
        if self.scale is not None:
            return self.scale.to(groups.device), 0.0 if self.zero_point is None else self.zero_point.to(groups.device)
        if self.scheme.is_symmetric:
            return (groups.abs().amax(-1, keepdim=True) / 127.5).clamp(min=SMALLEST_SCALE), 0.0
        lowest = groups.amin(-1, keepdim=True).clamp(max=0)
        highest = groups.amax(-1, keepdim=True).clamp(min=0)
        scales = ((highest - lowest) / 255).clamp(min=SMALLEST_SCALE)
        return scales, (-128 - lowest / scales).clamp(-128, 127).round()

    def _groups(self, states: Tensor) -> Tensor:
        """Return the inputs in float32, as `[..., groups, group size]`."""
        size = self.scheme.group_size or states.shape[-1]
        if lacking := -states.shape[-1] % size:
            states = pad(states, (0, lacking))
        return states.float().reshape(*states.shape[:-1], -1, size)


class RoundedLinear(nn.Module):
    """A layer whose weights were expanded, and whose inputs are still rounded. The layer may be any library's."""

    def __init__(self, layer: nn.Module, rounding: InputRounding) -> None:
        super().__init__()
        self.layer = layer
        self.rounding = rounding

    @property
    def weight(self) -> Any:
        """Some models look at the type of a layer's weight."""
        return self.layer.weight

    def forward(self, states: Tensor) -> Any:
        return self.layer(self.rounding(states))
