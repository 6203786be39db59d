"""Gives a model's layers the fused kernels.

A layer of Llama's layout is replaced whole. In any other, each RMS norm, gated MLP and attention like Llama's is
replaced by itself, and the rest stays as transformers has it. A model of an unlisted type keeps all its own code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.engines.fp8_linear import Fp8Linear
from warmbatch_worker.engines.planned.backend import Attend, CacheShape
from warmbatch_worker.engines.planned.hf_model import attention_params_of, decoder_of, is_stock, layers_of
from warmbatch_worker.engines.planned.triton_backend.kernels.elementwise import Norm, activate, normalize, rotate
from warmbatch_worker.engines.planned.triton_backend.projections import fp8_product, projection_of

_IS_GELU = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True, "PytorchGELUTanh": True}  # By class.


class FusedLayers:
    is_on = True  # Otherwise each module runs its own code again.

    def __init__(self, model: Any, shape: CacheShape) -> None:
        support = planned_support(model.config)
        self._shape = shape
        self._fuses_attention = support.llama_attention
        self._norm_offset = support.norm_offset
        if not support.is_listed:  # A norm or an MLP with a familiar name may compute something else.
            return
        for layer in layers_of(model):
            if support.fused and all(map(is_stock, (layer, layer.self_attn, layer.mlp))) and _is_gated(layer.mlp):
                self._replace(layer, self._llama_layer(layer))
            else:
                self._fuse_parts(layer)
        for module in decoder_of(model).modules():
            if is_stock(module) and type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight"):
                self._replace(module, partial(_normalize_any, self._norm(module)))
            elif isinstance(module, Fp8Linear):  # For those that are called one by one.
                self._replace(module, partial(module.forward, product=fp8_product))

    def _fuse_parts(self, layer: Any) -> None:
        for module in layer.modules():
            if self._fuses_attention and is_stock(module) and hasattr(module, "o_proj"):
                self._replace(module, self._attention(module))
            elif is_stock(module) and _is_gated(module):
                self._replace(module, _Mlp(module))

    def _replace(self, module: Any, fused: Callable[..., Any]) -> None:
        own = module.forward
        module.forward = lambda *arguments, **keywords: (fused if self.is_on else own)(*arguments, **keywords)

    def _norm(self, module: Any) -> Norm:
        if module is None:
            return Norm(None)
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(module.weight, float(epsilon), self._norm_offset)

    def _attention(self, module: Any) -> "_Attention":
        norms = (self._norm(getattr(module, name, None)) for name in ("q_norm", "k_norm"))
        return _Attention(module, self._shape, *norms)

    def _llama_layer(self, layer: Any) -> Callable[..., Tensor]:
        attention = self._attention(layer.self_attn)
        attention_norm = self._norm(layer.input_layernorm)
        mlp = _Mlp(layer.mlp)
        mlp_norm = self._norm(layer.post_attention_layernorm)

        def forward(hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any) -> Tensor:
            residual = hidden[0]
            states = normalize(residual, attention_norm, attention.first.fp8_scale)
            attention.last.add_to(residual, attention.inner(states, position_embeddings, attend))
            mlp.last.add_to(residual, mlp.inner(normalize(residual, mlp_norm, mlp.first.fp8_scale)))
            return hidden

        return forward


class _Attention:
    def __init__(self, module: Any, shape: CacheShape, query_norm: Norm, key_norm: Norm) -> None:
        names = ["qkv_proj"] if hasattr(module, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        self.first = projection_of(*(getattr(module, name) for name in names))
        self.last = projection_of(module.o_proj)
        self._shape = shape
        self._norms = query_norm, key_norm
        self._params = attention_params_of(module)

    def __call__(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, attend: Attend, **_: Any
    ) -> tuple[Tensor, None]:
        return self.last(self.inner(hidden_states[0], position_embeddings, attend))[None], None

    def inner(self, states: Tensor, position_embeddings: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        """Return what the last projection takes."""
        heads = self._shape.heads
        rotated_heads = heads + self._shape.kv_heads
        projected = self.first(states).unflatten(1, (-1, self._shape.head_size))
        cos, sin = (table[0] for table in position_embeddings)
        rotated = rotate(projected[:, :rotated_heads], cos, sin, heads, *self._norms)
        return attend(rotated[:, :heads], rotated[:, heads:], projected[:, rotated_heads:], self._params).flatten(1)


class _Mlp:
    def __init__(self, module: Any) -> None:
        names = ["gate_up_proj"] if hasattr(module, "gate_up_proj") else ["gate_proj", "up_proj"]
        self.first = projection_of(*(getattr(module, name) for name in names))
        self.last = projection_of(module.down_proj)
        self._is_gelu = _IS_GELU[_activation_of(module)]

    def __call__(self, states: Tensor) -> Tensor:
        return self.last(self.inner(states.flatten(0, -2).contiguous())).view(states.shape)

    def inner(self, states: Tensor) -> Tensor:
        """Return what the last projection takes."""
        return activate(self.first(states), self._is_gelu, self.last.fp8_scale)


def _normalize_any(norm: Norm, states: Tensor) -> Tensor:
    return normalize(states.flatten(0, -2).contiguous(), norm).view(states.shape)


def _is_gated(module: Any) -> bool:
    is_mlp = type(module).__name__.endswith("MLP") and hasattr(module, "down_proj")
    return is_mlp and _activation_of(module) in _IS_GELU


def _activation_of(mlp: Any) -> str:
    return type(mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn).__name__
