"""One rank's share of a model, without DeepSpeed.

Torch's own way makes every weight a DTensor, which Neural Compressor cannot convert. Here layers stay plain.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from warmbatch_worker.architectures import model_types
from warmbatch_worker.checkpoints.model import empty_model, load_weights
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ModelSource

_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUT = ("o_proj", "down_proj")


def check(plan: ResolvedConfig, device: str, config: Any) -> None:
    is_habanas = (device, plan.engine) == ("hpu", "padded")
    types = model_types(lambda each: each.gaudi.native_tensor_parallel if is_habanas else each.native_tensor_parallel)
    obstacles = {
        f"splits only {', '.join(types)}, not {config.model_type}": config.model_type not in types,
        "has no FP8 in optimum-habana": is_habanas and plan.settings.fp8,
        "has no --assistant-model in optimum-habana": is_habanas and plan.models.assistant,
    }
    if is_habanas and config.model_type in types:
        is_even = config.intermediate_size == plan.ranks * int(
            config.intermediate_size / config.hidden_size / plan.ranks * config.hidden_size
        )
        obstacles["cannot share out this model's sizes"] = (
            not is_even or config.head_dim * config.num_attention_heads != config.hidden_size
        )
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise Refused(f"--parallel-strategy native {obstacle}; use deepspeed.")


def load(plan: ResolvedConfig, source: ModelSource, device: str) -> Any:
    dtype, rank = getattr(torch, plan.dtype), distributed.get_rank()
    whole = load_weights(source, dtype)  # Mapped from the files, so the ranks share its memory.
    if (device, plan.engine) == ("hpu", "padded"):
        return _by_optimum_habana(whole, source, rank, plan.ranks)
    for parent in list(whole.modules()):
        for name, child in list(parent.named_children()):
            if name in _BY_OUTPUT:
                setattr(
                    parent, name, _linear(*(_share(part, 0, rank, plan.ranks) for part in (child.weight, child.bias)))
                )
            elif name in _BY_INPUT:
                setattr(parent, name, _Summed(_linear(_share(child.weight, 1, rank, plan.ranks), None), child.bias))
    return whole


def _by_optimum_habana(whole: Any, source: ModelSource, rank: int, ranks: int) -> Any:
    from optimum.habana.distributed.serialization import load_state_dict_into_model
    from optimum.habana.distributed.strategy import TensorParallelStrategy

    torch._C._distributed_c10d._register_process_group("default", distributed.group.WORLD)  # type: ignore[arg-type]
    model = empty_model(source, whole.dtype, parallel_strategy=TensorParallelStrategy())
    # Not its own reader, which takes every .bin file for weights and does not notice a missing one.
    load_state_dict_into_model(
        model, whole.state_dict(), whole.config.model_type, "hf", "tp", None, torch.device("cpu"), rank, ranks
    )
    return model.eval().requires_grad_(False)


def _share(whole: Tensor | None, dimension: int, rank: int, ranks: int) -> Tensor | None:
    return (
        None
        if whole is None
        else whole.tensor_split(ranks, dimension)[rank].clone(memory_format=torch.contiguous_format)
    )


def _linear(weight: Tensor | None, bias: Tensor | None) -> nn.Linear:
    assert weight is not None
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return linear.requires_grad_(False)


class _Summed(nn.Module):
    def __init__(self, part: nn.Linear, bias: Tensor | None) -> None:
        super().__init__()
        self.part, self.bias = part, bias

    def forward(self, states: Tensor) -> Tensor:
        out: Tensor = self.part(states)
        distributed.all_reduce(out)
        return out if self.bias is None else out + self.bias
