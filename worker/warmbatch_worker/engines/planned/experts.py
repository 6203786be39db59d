"""Reads transformers' mixtures of experts. Version 4.55 keeps a module for each expert, and 5 stacks their weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

ROUTERS = ("gate", "router", "shared_expert_gate")  # The names of the layers that weigh the experts.


class ExpertWeights(NamedTuple):
    """An expert computes `down(activation(gate(x)) * up(x))`."""

    gate: Tensor
    up: Tensor
    down: Tensor
    activation: nn.Module
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    limit: float | None = None  # See `gated`.


@dataclass(frozen=True, kw_only=True)
class MixtureParts:
    router: Tensor
    experts: list[ExpertWeights]
    chosen: int  # How many experts each token goes through.
    returns_scores: bool  # Whether the layer around the mixture expects the router's scores beside its output.
    router_bias: Tensor | None = None
    is_normalized: bool = True  # Whether the softmax covers only the chosen experts.
    scales_inputs: bool = False  # There is no softmax. An expert's input is scaled by the sigmoid of its score.
    shared: Any = None  # An expert that every token goes through.
    shared_gate: Any = None


class Swish(nn.Module):
    def __init__(self, slope: float) -> None:
        super().__init__()
        self.slope = slope

    def forward(self, states: Tensor) -> Tensor:
        return states * (states * self.slope).sigmoid()


def gated(gate: Tensor, up: Tensor, activation: nn.Module, limit: float | None) -> Any:
    """Return what an expert's last layer takes. With a limit, that is gpt-oss's clamped form."""
    if limit is None:
        return activation(gate) * up
    return activation(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + 1)


def is_mixture(module: nn.Module) -> bool:
    """Return whether `parts_of` can read the module, which must be of a listed model type."""
    return type(module).__name__.endswith(("SparseMoeBlock", "GptOssMLP", "Llama4TextMoe"))


def parts_of(mixture: Any, config: Any) -> MixtureParts:
    """Return a mixture's parts, without copying any weight."""
    chosen = config.num_experts_per_tok
    if config.model_type == "gpt_oss":
        return MixtureParts(
            router=mixture.router.weight,
            router_bias=mixture.router.bias,
            experts=_interleaved_experts(mixture.experts),
            chosen=chosen,
            returns_scores=True,
        )
    if config.model_type == "llama4_text":
        return MixtureParts(
            router=mixture.router.weight,
            experts=_experts(mixture.experts, is_transposed=True),
            chosen=chosen,
            returns_scores=True,
            scales_inputs=True,
            shared=mixture.shared_expert,
        )
    return MixtureParts(
        router=mixture.gate.weight,
        experts=_experts(mixture.experts, is_transposed=False),
        chosen=chosen,
        returns_scores=isinstance(mixture.experts, nn.ModuleList),
        is_normalized=getattr(config, "norm_topk_prob", True),
        shared=getattr(mixture, "shared_expert", None),
        shared_gate=getattr(mixture, "shared_expert_gate", None),
    )


def _experts(experts: Any, is_transposed: bool) -> list[ExpertWeights]:
    if not hasattr(experts, "gate_up_proj"):
        return list(map(_weights_of_module, experts))
    stacks = (each.mT if is_transposed else each for each in (experts.gate_up_proj, experts.down_proj))
    return [
        ExpertWeights(gate=both[: len(both) // 2], up=both[len(both) // 2 :], down=down, activation=experts.act_fn)
        for both, down in zip(*stacks, strict=True)
    ]


def _weights_of_module(expert: Any) -> ExpertWeights:
    names = ("w1", "w3", "w2") if hasattr(expert, "w1") else ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (getattr(expert, name).weight for name in names)
    return ExpertWeights(gate, up, down, expert.act_fn if hasattr(expert, "act_fn") else expert.activation_fn)


def _interleaved_experts(experts: Any) -> list[ExpertWeights]:
    """Return gpt-oss's experts, whose first layer has the gate's outputs and the others in turn."""
    return [
        ExpertWeights(
            gate=experts.gate_up_proj[number].T[::2],
            up=experts.gate_up_proj[number].T[1::2],
            down=experts.down_proj[number].T,
            activation=Swish(experts.alpha),
            gate_bias=experts.gate_up_proj_bias[number, ::2],
            up_bias=experts.gate_up_proj_bias[number, 1::2],
            down_bias=experts.down_proj_bias[number],
            limit=experts.limit,
        )
        for number in range(len(experts.gate_up_proj))
    ]


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach().contiguous(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach().contiguous(), requires_grad=False)
    return linear
