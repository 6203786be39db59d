"""Gaudi's kernels for the planned engine, and the way in which its layers are compiled."""

from typing import Any

import torch
import torch.fx.experimental._config
from torch import Tensor

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.engines.fp8_linear import Fp8Linear, Fp8Support
from warmbatch_worker.engines.planned.hf_model import Forward
from warmbatch_worker.engines.planned.static.kernels import Fp8Kernels
from warmbatch_worker.engines.scaled_linear import FP8, LARGEST_FP8

_LARGEST_ON_GAUDI_2 = 240.0  # Its FP8 keeps the highest exponent for infinity and NaN.
_MAX_TRACES = 4096  # Past its limit, which is 8 by default, dynamo silently stops compiling.


class GaudiKernels:
    def __init__(self, config: Any) -> None:
        from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
        from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

        self._attention = FusedSDPA
        self._norm = FusedRMSNorm
        self._rotate = apply_rotary_pos_emb
        self._halves = RotaryPosEmbeddingMode.BLOCKWISE
        self._bfloat16_softmax = "fp32" if planned_support(config).float32_softmax else "fast"

    def attention(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
        # No dropout, not causal, and in the mode that never holds all the scores.
        out: Tensor = self._attention.apply(query, keys, values, bias, 0.0, False, scale, self._softmax(query), True)
        return out

    def partial_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Call the operation behind `FusedSDPA`. It returns its softmax's statistics if asked as for training."""
        is_grouped = query.shape[1] != keys.shape[1]
        if is_grouped:
            query = query.unflatten(1, (keys.shape[1], -1))
            keys, values, bias = keys[:, :, None], values[:, :, None], bias[:, :, None]
        results = torch.ops.hpu.sdpa_recomp_fwd(
            query, keys, values, bias, 0.0, scale, False, True, self._softmax(query), None, "right"
        )
        out, peaks, inverse_totals = (each.flatten(1, 2) if is_grouped else each for each in results[:3])
        return out, peaks.float() - inverse_totals.float().log()

    def rms_norm(self, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out: Tensor = self._norm.apply(states, weight, epsilon)
        return out

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out: Tensor = self._rotate(states, cos, sin, None, 0, self._halves)
        return out

    def _softmax(self, query: Tensor) -> str:
        return self._bfloat16_softmax if query.dtype == torch.bfloat16 else "none"


class GaudiFp8Kernels(Fp8Kernels):
    storage = torch.float8_e4m3fn

    def __init__(self, card: str) -> None:
        if card.upper().startswith("GAUDI2"):
            self.largest = _LARGEST_ON_GAUDI_2

    def encode(self, values: Tensor, scale: Tensor) -> Tensor:
        encoded: Tensor = torch.ops.hpu.cast_to_fp8_v2(values, scale.reciprocal(), False, False, self.storage)[0]
        return encoded

    def decode(self, stored: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        decoded: Tensor = torch.ops.hpu.cast_from_fp8(stored, scale, dtype)
        return decoded

    def matmul(self, left: Tensor, left_scale: Tensor, stored: Tensor, scale: Tensor, *, transposed: bool) -> Tensor:
        product: Tensor = torch.ops.hpu.fp8_gemm_v2(
            self.encode(left, left_scale), False, stored, transposed, None, left.dtype, left_scale, scale, None, False
        )
        return product


def fp8_support_of(card: str) -> Fp8Support:
    """Gaudi 2 gets a checkpoint's values halved and its scales doubled, which changes only the very smallest values."""
    has_whole_range = GaudiFp8Kernels(card).largest == LARGEST_FP8
    return Fp8Support(_fp8_product, LARGEST_FP8 if has_whole_range else LARGEST_FP8 / 2)


def rounded_to_fp8(states: Tensor, scales: Tensor, largest: float) -> Tensor:
    """Return the states divided by their scales, in FP8. Values beyond the range saturate."""
    limits = (scales * largest).to(states.dtype)
    within = states.clamp(-limits, limits)
    rounded: Tensor = torch.ops.hpu.cast_to_fp8_v2(within, scales.reciprocal(), False, False, FP8)[0]
    return rounded


def _fp8_product(layer: Fp8Linear, states: Tensor) -> Tensor:
    scales = layer.rounding.fp8_scales(states)
    rounded = rounded_to_fp8(states, scales, layer.rounding.largest_fp8)
    product: Tensor = torch.ops.hpu.fp8_gemm_v2(
        rounded, False, layer.weight, True, None, states.dtype, scales, layer.weight_scale.view(-1), layer.bias, False
    )
    return product


def compile_layer(forward: Forward) -> Forward:
    """Have dynamo trace a layer for all sizes at once. The bridge then compiles a static recipe for each shape."""
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = _MAX_TRACES
    torch._dynamo.config.specialize_float = True  # The kernels take their scales as constants.
    torch._dynamo.config.force_nn_module_property_static_shapes = False  # Adapters' hooks hold a number for each token.
    torch.fx.experimental._config.use_duck_shape = False  # Sizes that happen to be equal at first need not stay so.
    options: dict[str, Any] = {"keep_input_mutations": True, "force_static_compile": True}
    return torch.compile(forward, backend="hpu_backend", dynamic=True, options=options)
