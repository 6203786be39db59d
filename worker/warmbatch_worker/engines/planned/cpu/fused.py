"""Models with Llama's layout, run as nine kernels a layer with nothing of torch between them."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.engines.input_rounding import RoundedLinear
from warmbatch_worker.engines.int8_linear import Int8Linear
from warmbatch_worker.engines.planned.backend import AttentionParams
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Buffer, padded, whole_vectors
from warmbatch_worker.engines.planned.cpu.kernels.elementwise import gate, rms_norm, rotate
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.linear import Linear, Weight
from warmbatch_worker.engines.planned.cpu.lora import AdapterRuns, linear_with
from warmbatch_worker.engines.planned.cpu.paged import PagedAttention
from warmbatch_worker.engines.planned.cpu.panels import Int8Weight
from warmbatch_worker.engines.planned.cpu.patched import curve_of
from warmbatch_worker.engines.planned.hf_model import RotaryTable, attention_params_of
from warmbatch_worker.engines.planned.images.inputs import TokenImages, rotary_axes
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.lora import lora_weights_of
from warmbatch_worker.engines.planned.step import Step


def can_fuse(model: Any) -> bool:
    """Return whether the model is transformers' own, with Llama's layout, plain layers and a known activation."""
    model_type = model.config.model_type
    is_transformers_class = type(model).__module__ == f"transformers.models.{model_type}.modeling_{model_type}"
    if not is_transformers_class or not planned_support(model.config).fused:
        return False
    kinds = {type(module) for module in model.base_model.modules()}
    if RoundedLinear in kinds or {Int8Linear, torch.nn.Linear} <= kinds:
        return False
    return curve_of(model.base_model.layers[0].mlp.act_fn) is not None


@dataclass(frozen=True)
class _Layer:
    attention_norm: Array
    qkv: Linear
    head_norms: Array  # Qwen3 normalizes each head of the queries and keys; empty for the others.
    attention_params: AttentionParams
    output: Linear
    mlp_norm: Array
    gate_and_up: Linear
    down: Linear


class FusedModel:
    def __init__(self, model: Any, context: int, arithmetic: Arithmetic, attention: PagedAttention) -> None:
        """This takes the layers out of `model`, one by one, so that their weights never exist twice."""
        base = model.base_model
        self._arithmetic = arithmetic
        self._attention = attention
        self._runs = AdapterRuns()
        self._width = model.config.hidden_size
        self._epsilon = float(model.config.rms_norm_eps)
        self._embedding = base.embed_tokens
        self._cos, self._sin = (part.numpy() for part in RotaryTable(base.rotary_emb, context, torch.empty(0)).table())
        self._rotary_axes = rotary_axes(model.config, torch.device("cpu"))
        curve = curve_of(base.layers[0].mlp.act_fn)
        assert curve
        self._curve = curve
        self._layers = [self._fuse(base.layers.pop(0)) for _ in range(len(base.layers))]
        self._final_norm = padded(base.norm.weight)
        self._states = Buffer()
        self._products = Buffer()
        self._normed = Buffer(arithmetic.inputs)
        self._gated = Buffer(arithmetic.inputs)

    def forward(self, step: Step, layout: StepLayout) -> Tensor:
        shape = self._attention.shape
        states = self._states.take(len(step.tokens), whole_vectors(self._width))
        images = TokenImages.of(step, len(step.tokens))
        embeddings = self._embedding(torch.tensor(step.tokens))
        residual = torch.from_numpy(states)[:, : self._width]
        residual[:] = images.embed(embeddings) if images else embeddings
        rotation = self._rotation(layout, images)
        self._runs.find(layout.adapters)
        for number, layer in enumerate(self._layers):
            qkv = self._project(states, layer.attention_norm, layer.qkv)
            rotated = shape.heads + shape.kv_heads
            rotate(qkv, rotated, layer.head_norms, self._epsilon, *rotation)
            attended = self._attention(number, qkv, layer.attention_params)
            if layer is self._layers[-1]:  # The cache has all it needs, so only the outputs go on.
                states = states[step.outputs]
                residual = torch.from_numpy(states)[:, : self._width]
                images = images and images.rows(torch.tensor(step.outputs, dtype=torch.int64))
                attended = attended[step.outputs]
                self._runs.find(layout.adapters[step.outputs])
            layer.output.add(attended, states)
            gated = self._gated.take(len(states), layer.down.input_width)
            gate(self._project(states, layer.mlp_norm, layer.gate_and_up), *self._curve, gated)
            layer.down.add(gated, states)
            if images:
                residual.copy_(images.after_layer(number, residual))
        hidden = np.empty_like(states)
        rms_norm(states, self._final_norm, self._width, self._epsilon, hidden)
        return torch.from_numpy(hidden)[:, : self._width]

    def _rotation(self, layout: StepLayout, images: TokenImages | None) -> tuple[Array, Array, Array]:
        """Return each token's row in two tables, and those tables: the cosines and the sines."""
        indices = images.rotary_indices(torch.from_numpy(layout.positions), self._rotary_axes) if images else None
        if indices is None:
            return layout.positions, self._cos, self._sin
        cos, sin = (torch.from_numpy(table).gather(0, indices).numpy() for table in (self._cos, self._sin))
        return np.arange(len(indices)), cos, sin

    def _project(self, states: Array, norm: Array, linear: Linear) -> Array:
        normed = self._normed.take(*states.shape)
        rms_norm(states, norm, self._width, self._epsilon, normed)
        return linear.write(normed, self._products.take(len(states), linear.width))

    def _fuse(self, layer: Any) -> _Layer:
        attention = layer.self_attn
        mlp = layer.mlp
        shape = self._attention.shape
        head_norms = torch.empty(0, shape.head_size)
        if hasattr(attention, "q_norm"):
            head_norms = torch.stack(
                [attention.q_norm.weight] * shape.heads + [attention.k_norm.weight] * shape.kv_heads
            )
        return _Layer(
            attention_norm=padded(layer.input_layernorm.weight),
            qkv=self._join(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=head_norms.detach().float().numpy(),
            attention_params=attention_params_of(attention),
            output=self._join(attention.o_proj),
            mlp_norm=padded(layer.post_attention_layernorm.weight),
            gate_and_up=self._join(mlp.gate_proj, mlp.up_proj, gap=-mlp.up_proj.out_features % whole_vectors(1)),
            down=self._join(mlp.down_proj),
        )

    def _join(self, *linears: Any, gap: int = 0) -> Linear:
        """Return one layer whose outputs are those of all the given ones, each followed by `gap` zeros."""

        def stacked(parts: list[Tensor]) -> Tensor:
            return torch.cat([piece for part in parts for piece in (part, part.new_zeros(gap, *part.shape[1:]))])

        bias = None if linears[0].bias is None else stacked([linear.bias for linear in linears])
        starts = accumulate((linear.out_features + gap for linear in linears), initial=0)
        parts = list(zip(map(lora_weights_of, linears), starts, strict=False))
        values = stacked([linear.weight.detach() for linear in linears])
        weight: Weight = values
        if isinstance(linears[0], Int8Linear):
            weight = Int8Weight(values, stacked([linear.weight_scale[:, 0] for linear in linears]))
        return linear_with(weight, bias, self._arithmetic, parts, self._runs)
