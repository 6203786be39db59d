"""Runs a model's decoder layers through one function, which a device compiles once for all of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.engines.planned.backend import Attend
from warmbatch_worker.engines.planned.hf_model import Forward, attention_params_of, decoder_of, is_stock
from warmbatch_worker.engines.planned.lora import lora_weights_of
from warmbatch_worker.engines.planned.static.kernels import FusedKernels


class LayerRunner:
    def __init__(
        self,
        model: Any,
        fused: FusedKernels | None,
        compile_layer: Callable[[Forward], Forward],
        boundary: Callable[[], object],
    ) -> None:
        self._fused = fused if planned_support(model.config).fused else None
        if self._fused is not None and is_stock(norm := decoder_of(model).norm):
            norm.forward = partial(_normalize, self._fused, norm)
        self._call = compile_layer(_call)
        self._call_fused = compile_layer(_llama_layer)
        self._boundary = boundary

    def forward_of(self, layer: Any) -> Forward:
        """Return what to call in place of the layer's `forward`."""
        if self._fused is not None and is_stock(layer):
            return partial(self._run, self._call_fused, self._fused, layer)
        return partial(self._run, self._call, layer.forward)

    def _run(self, function: Forward, *arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        self._boundary()  # Else a lazy device would take the whole model as one graph, which is slow to compile.
        return result


def _normalize(kernels: FusedKernels, norm: Any, states: Tensor) -> Tensor:
    return kernels.rms_norm(states, norm.weight, norm.variance_epsilon)


def _call(forward: Forward, *arguments: Any, **keywords: Any) -> Any:
    return forward(*arguments, **keywords)


def _llama_layer(
    kernels: FusedKernels,
    layer: Any,
    hidden: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attend: Attend,
    **_: Any,
) -> Tensor:
    """Run a layer of Llama's layout with fused norms and rotations, which saves half the traffic of its states."""
    attention = layer.self_attn
    states = _normalize(kernels, layer.input_layernorm, hidden)
    query, key, value = (
        project(states).view(hidden.shape[1], -1, attention.head_dim)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query = _normalize(kernels, attention.q_norm, query)
        key = _normalize(kernels, attention.k_norm, key)
    cos, sin = (table[0, :, None] for table in position_embeddings)
    out = attend(kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin), value, attention_params_of(attention))
    hidden = _add_projected(hidden, attention.o_proj, out.reshape(1, hidden.shape[1], -1))
    states = _normalize(kernels, layer.post_attention_layernorm, hidden)
    mlp = layer.mlp
    return _add_projected(hidden, mlp.down_proj, mlp.act_fn(mlp.gate_proj(states)) * mlp.up_proj(states))


def _add_projected(residual: Tensor, projection: Any, states: Tensor) -> Tensor:
    """Add a linear layer's output to the residual. That is one operation, unless a library or an adapter has a part."""
    if type(projection) is torch.nn.Linear and projection.bias is None and not lora_weights_of(projection):
        return torch.addmm(residual[0], states[0], projection.weight.T)[None]
    total: Tensor = residual + projection(states)
    return total
