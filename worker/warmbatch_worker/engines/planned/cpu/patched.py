"""A Hugging Face model on the CPU, with our kernels for the layers that torch rounds differently in each batch."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from warmbatch_worker.engines.int8_linear import Int8Linear
from warmbatch_worker.engines.planned.backend import AttentionParams
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, as_array, as_tensor, padded
from warmbatch_worker.engines.planned.cpu.experts import MixtureOfExperts
from warmbatch_worker.engines.planned.cpu.kernels.elementwise import GELU_TANH, SILU, activate
from warmbatch_worker.engines.planned.cpu.linear import Linear, weight_of
from warmbatch_worker.engines.planned.cpu.lora import AdapterRuns, linear_with
from warmbatch_worker.engines.planned.cpu.paged import PagedAttention
from warmbatch_worker.engines.planned.experts import ROUTERS, Swish, is_mixture, parts_of
from warmbatch_worker.engines.planned.hf_model import HfModel, decoder_of
from warmbatch_worker.engines.planned.images.inputs import TokenImages
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.lora import lora_weights_of
from warmbatch_worker.engines.planned.step import Step

_ACTIVATIONS = {
    "SiLU": SILU,
    "SiLUActivation": SILU,
    "FastGELUActivation": GELU_TANH,
    "GELUTanh": GELU_TANH,
    "NewGELUActivation": GELU_TANH,
    "PytorchGELUTanh": GELU_TANH,
}
_ACTIVATION_NAMES = ("act", "act_fn", "activation_fn")


def curve_of(activation: nn.Module) -> tuple[float, float] | None:
    """Return the coefficients with which our kernel computes the activation, or None if it cannot."""
    if isinstance(activation, Swish):
        return activation.slope, 0.0
    return _ACTIVATIONS.get(type(activation).__name__)


class PatchedModel:
    def __init__(self, model: Any, context: int, arithmetic: Arithmetic, attention: PagedAttention) -> None:
        self._attention = attention
        self._runs = AdapterRuns()
        _patch_within(decoder_of(model), model.config, arithmetic, self._runs)
        self._original = HfModel(model, context, torch.empty(0))

    def forward(self, step: Step, layout: StepLayout) -> Tensor:
        self._runs.find(layout.adapters)
        positions = torch.from_numpy(layout.positions)
        adapters = torch.from_numpy(layout.adapters)
        hidden = self._original.forward(
            torch.tensor(step.tokens),
            positions,
            adapters,
            lambda layer: partial(self._attend, layer),
            TokenImages.of(step, len(step.tokens)),
        )
        return hidden[step.outputs]

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        qkv = torch.cat([query, key, value], 1).flatten(1).contiguous()
        out = as_tensor(self._attention(layer, qkv.numpy(), attention_params))
        return out[:, : query[0].numel()].float().reshape(query.shape)


def pack_linear_layers(model: Any, dtype: torch.dtype) -> None:
    """Patch the linear layers of a model that is otherwise left as it is.

    Torch's own lay the weights out anew for every product.
    """
    arithmetic = Arithmetic.on_torchs_threads(dtype)
    for parent in [module for module in model.modules() if next(module.children(), None) is not None]:
        for name, child in list(parent.named_children()):
            # Torch's own attention reads its layer's weights.
            if isinstance(child, nn.Linear | Conv1D) and not isinstance(parent, nn.MultiheadAttention):
                setattr(parent, name, _patched(name, child, arithmetic, AdapterRuns()))


def swap_packed_layers(one: Any, other: Any) -> None:
    for name, ours in one.named_modules():
        if isinstance(ours, _PackedLinear):
            theirs = other.get_submodule(name)
            ours._linear, theirs._linear = theirs._linear, ours._linear


def _patch_within(parent: nn.Module, config: Any, arithmetic: Arithmetic, runs: AdapterRuns) -> None:
    """Patch the module's children one by one, so that only one child's weights exist twice."""
    for name in [name for name, _ in parent.named_children()]:
        child = getattr(parent, name)
        if is_mixture(child):
            child = MixtureOfExperts(parts_of(child, config))
            setattr(parent, name, child)
        _patch_within(child, config, arithmetic, runs)
        setattr(parent, name, _patched(name, child, arithmetic, runs))


def _patched(name: str, module: Any, arithmetic: Arithmetic, runs: AdapterRuns) -> Any:
    if isinstance(module, nn.Linear | Conv1D | Int8Linear):
        if name in ROUTERS:  # A small error would change the experts.
            arithmetic = replace(arithmetic, rounds_to_int8=False)
        linear = linear_with(weight_of(module), module.bias, arithmetic, [(lora_weights_of(module), 0)], runs)
        return _PackedLinear(linear, arithmetic)
    if name in _ACTIVATION_NAMES:
        return _Activation(module)
    if isinstance(module, nn.Embedding):
        module.register_forward_hook(lambda _module, _inputs, embedded: embedded.float())
    elif next(module.children(), None) is None:
        module.float()
    return module


class _PackedLinear(nn.Module):
    def __init__(self, linear: Linear, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._linear = linear
        self._input_type = arithmetic.inputs
        self._input_dtype = torch.bfloat16 if arithmetic.inputs == np.uint16 else torch.float32

    def forward(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        is_whole = rows.shape[1] == self._linear.input_width
        inputs = as_array(rows.to(self._input_dtype).contiguous()) if is_whole else padded(rows, self._input_type)
        out = torch.empty(len(inputs), self._linear.width)
        self._linear.write(inputs, out.numpy())
        return out[:, : self._linear.outputs].contiguous().to(states.dtype).view(*states.shape[:-1], -1)


class _Activation(nn.Module):
    """Replaces torch's activation, which uses another formula for the elements after its last whole vector."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._original = original
        self._curve = curve_of(original)

    def forward(self, states: Tensor) -> Tensor:
        if self._curve is None:
            return torch.stack([self._original(row) for row in states.flatten(0, -2)]).view(states.shape)
        values = padded(states, np.float32)
        activate(values.reshape(-1), *self._curve)
        return torch.from_numpy(values)[..., : states.shape[-1]]
