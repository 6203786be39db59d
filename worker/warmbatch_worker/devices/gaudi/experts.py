"""Gives a mixture's experts Gaudi's fused kernel, which routes the tokens on the card in static shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.devices.gaudi.kernels import rounded_to_fp8
from warmbatch_worker.engines.fp8_linear import Fp8Linear
from warmbatch_worker.engines.input_rounding import scales_for_fp8
from warmbatch_worker.engines.planned.static.mixture import DenseExperts, StaticMixture

_ACTIVATIONS = ("silu", "gelu", "relu")
_PROJECTIONS = {"w1": "gate_proj", "w2": "up_proj", "w3": "down_proj"}  # The kernel's names, which are not Mixtral's.


def fuse_experts(model: Any, end_graph: Callable[[], None] | None) -> None:
    """Fuse the experts that the kernel can run, and leave the others dense. `end_graph` is for lazy mode."""
    for mixture in [module for module in model.modules() if isinstance(module, StaticMixture)]:
        dense = mixture.experts
        assert isinstance(dense, DenseExperts)
        kind = _kernel_for(dense, mixture.router.dtype)
        if kind and dense.is_plain and model.config.hidden_act in _ACTIVATIONS:
            mixture.experts = kind(dense, model.config.hidden_act)
        if end_graph:  # A lazy collective must not share a graph with what it sums.
            mixture.experts.register_forward_hook(lambda *_: end_graph())


def _kernel_for(experts: DenseExperts, dtype: torch.dtype) -> "type[FusedExperts] | None":
    layers = [getattr(expert, name) for expert in experts.members for name in _PROJECTIONS.values()]
    if all(type(layer) is nn.Linear for layer in layers):
        return FusedExperts
    if all(type(layer) is Fp8Linear and not layer.has_blocks for layer in layers) and dtype == torch.bfloat16:
        return FusedCheckpointExperts
    if all(type(layer) in (nn.Linear, Fp8Linear) for layer in layers):
        return FusedExpandingExperts
    # Neural Compressor's layers have no such scale if they simulate FP8, or if they find it anew for each input.
    if dtype == torch.bfloat16 and all(getattr(layer, "scale_input", None) is not None for layer in layers):
        return FusedFp8Experts
    return None


class FusedExperts(nn.Module):
    def __init__(self, dense: DenseExperts, activation: str) -> None:
        super().__init__()
        self.members = dense.members
        self._first = dense.first
        self._activation = activation

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        return torch.ops.hpu.mixture_of_experts(
            hidden_states=tokens, permuted_weights=True, **self._arguments(chosen, shares)
        )

    def _arguments(self, chosen: Tensor, shares: Tensor) -> dict[str, Any]:
        return {
            "expert_routing_table": chosen,
            "router_weights": shares,
            **{name: [layer.weight for layer in self._layers(name)] for name in _PROJECTIONS},
            "activation": self._activation,
            "experts_min": self._first,
            "experts_max": self._first + len(self.members) - 1,
        }

    def _layers(self, name: str) -> list[Any]:
        return [getattr(expert, _PROJECTIONS[name]) for expert in self.members]


class FusedFp8Experts(FusedExperts):
    """Takes its weights and scales from the layers that Neural Compressor has converted, and so transposed.

    They were measured in the dense form, where every expert gets the same input. So one scale serves for that.
    """

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        entry = self._layers("w1")[0]
        kernels = torch.ops.hpu.mixture_of_experts
        kernel = kernels.fp8 if isinstance(entry.scale_input, Tensor) else kernels.fp8_scalars
        return kernel(
            hidden_states=entry.quant_input(tokens),
            d_scale_hidden_states=entry.scale_input,
            d_scale_intermediate_hidden_states=[layer.scale_input for layer in self._layers("w3")],
            **{f"d_scale_{name}": [layer.scale_weight for layer in self._layers(name)] for name in _PROJECTIONS},
            permuted_weights=False,
            **self._arguments(chosen, shares),
        )


class FusedCheckpointExperts(FusedExperts):
    """Multiplies by an FP8 checkpoint's weights. Each token gets its own scales, even if the checkpoint has some."""

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        largest = self._layers("w1")[0].rounding.largest_fp8
        scales = scales_for_fp8(tokens, largest)
        return torch.ops.hpu.mixture_of_experts.fp8_dynamic(
            hidden_states=rounded_to_fp8(tokens, scales, largest),
            d_scale_hidden_states=scales,
            **{f"d_scale_{name}": [each.weight_scale.view(-1) for each in self._layers(name)] for name in _PROJECTIONS},
            permuted_weights=True,
            **self._arguments(chosen, shares),
        )


class FusedExpandingExperts(FusedExperts):
    """Holds the FP8 weights that the kernel cannot take, and expands one mixture's for the time of its product."""

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        expanded = {name: [_expanded(layer) for layer in self._layers(name)] for name in _PROJECTIONS}
        return torch.ops.hpu.mixture_of_experts(
            hidden_states=tokens, permuted_weights=True, **self._arguments(chosen, shares) | expanded
        )


def _expanded(layer: Any) -> Any:
    return layer.expanded_weight() if type(layer) is Fp8Linear else layer.weight
