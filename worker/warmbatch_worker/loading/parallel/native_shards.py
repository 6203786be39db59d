"""Loads one rank's share of a model, without DeepSpeed.

Torch's own way makes every weight a DTensor, which Neural Compressor cannot convert. Here layers stay plain.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from warmbatch_worker.architectures.table import model_types
from warmbatch_worker.checkpoints.model import empty_model
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_set_to

_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUT = ("o_proj", "down_proj")


def check(resolved: ResolvedConfig, config: Any) -> None:
    option = option_set_to("parallel_strategy", "native")
    if resolved.uses_optimum_habana:
        able = model_types(lambda each: each.gaudi.native_tensor_parallel)
    else:
        able = model_types(lambda each: each.native_tensor_parallel)
    if config.model_type not in able:
        raise Refused(f"{option} splits only {', '.join(able)}, not {config.model_type}; use deepspeed.")
    if resolved.uses_optimum_habana and not _optimum_habana_splits_evenly(config, resolved.ranks):
        raise Refused(f"{option} cannot share out this model's sizes; use deepspeed.")


def _optimum_habana_splits_evenly(config: Any, ranks: int) -> bool:
    """Return whether its way to compute a rank's sizes, which goes through a ratio, gives back the whole."""
    mlp_share = int(config.intermediate_size / config.hidden_size / ranks * config.hidden_size)
    heads_fill_width = config.head_dim * config.num_attention_heads == config.hidden_size
    return bool(mlp_share * ranks == config.intermediate_size and heads_fill_width)


def split_dimension(layer: str) -> int | None:
    """Return the dimension along which the weight of the layer with that name is split, if it is."""
    own = layer.rpartition(".")[2]
    if own in _BY_OUTPUT:
        return 0
    return 1 if own in _BY_INPUT else None


def split(model: Any, resolved: ResolvedConfig, source: ModelSource, rank: int) -> Any:
    if resolved.uses_optimum_habana:
        return _by_optimum_habana(model, source, rank, resolved.ranks)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name in _BY_OUTPUT:
                weight = _share(child.weight, 0, rank, resolved.ranks)
                bias = None if child.bias is None else _share(child.bias, 0, rank, resolved.ranks)
                setattr(parent, name, _linear(weight, bias))
            elif name in _BY_INPUT:
                weight = _share(child.weight, 1, rank, resolved.ranks)
                setattr(parent, name, _RowParallelLinear(_linear(weight, None), child.bias))
    return model


def _by_optimum_habana(whole: Any, source: ModelSource, rank: int, ranks: int) -> Any:
    from optimum.habana.distributed.serialization import load_state_dict_into_model
    from optimum.habana.distributed.strategy import TensorParallelStrategy

    torch._C._distributed_c10d._register_process_group("default", distributed.group.WORLD)  # type: ignore[arg-type]
    model = empty_model(source, whole.dtype, parallel_strategy=TensorParallelStrategy())
    # Its own reader is not used, because that takes every .bin file for weights and overlooks a missing one.
    load_state_dict_into_model(
        model, whole.state_dict(), whole.config.model_type, "hf", "tp", None, torch.device("cpu"), rank, ranks
    )
    return model.eval().requires_grad_(False)


def _share(whole: Tensor, dimension: int, rank: int, ranks: int) -> Tensor:
    return whole.tensor_split(ranks, dimension)[rank].clone(memory_format=torch.contiguous_format)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return linear.requires_grad_(False)


class _RowParallelLinear(nn.Module):
    """A linear layer that is split by its inputs, so that the ranks' outputs are summed."""

    def __init__(self, part: nn.Linear, bias: Tensor | None) -> None:
        super().__init__()
        self.part = part
        self.bias = bias

    def forward(self, states: Tensor) -> Tensor:
        out: Tensor = self.part(states)
        distributed.all_reduce(out)
        return out if self.bias is None else out + self.bias
