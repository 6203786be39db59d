"""A linear layer that holds a W8A8 checkpoint's own integers and scales, until the CPU's kernels take them."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.input_rounding import InputRounding


class Int8Linear(nn.Module):
    weight_scale: Tensor

    def __init__(self, plain: Any, weight: Tensor, scales: Tensor, rounding: InputRounding) -> None:
        """It takes the place of `plain`. `scales` is `[outputs, 1]`."""
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("weight_scale", scales.contiguous())
        self.out_features = len(weight)
        self.bias = plain.bias
        self.lora_weights = getattr(plain, "lora_weights", {})
        self.rounding = rounding

    def forward(self, states: Tensor) -> Tensor:
        """Expand the weight for this one product. The self-check compares the kernels with this."""
        return linear(self.rounding(states), (self.weight * self.weight_scale).to(states.dtype), self.bias)
