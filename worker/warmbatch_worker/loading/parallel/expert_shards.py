"""Loads one rank's share of a mixture's experts, by transformers' own plan. Every rank has all the other weights.

In static shapes `make_mixtures_static` shares out the experts, so only `check` applies.
"""

from dataclasses import fields
from importlib.metadata import version
from typing import Any

import torch

from warmbatch_worker.architectures.table import architecture_of, model_types
from warmbatch_worker.checkpoints.model import load_weights
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


def check(resolved: ResolvedConfig, config: Any) -> None:
    option = option_name("enable_expert_parallel")
    if not architecture_of(config).is_mixture:
        mixtures = model_types(lambda each: each.is_mixture)
        raise Refused(f"{option} is for {', '.join(mixtures)}, not {config.model_type}; leave it out.")
    if not (resolved.has_static_mixtures or _has_plan(config)):
        raise Refused(
            f"transformers {version('transformers')} cannot share out the experts of {config.model_type} models; add "
            f"{option_name('static_shapes')}, or upgrade it."
        )
    if (experts := getattr(config, "num_experts", None) or config.num_local_experts) % resolved.ranks:
        raise Refused(f"{resolved.ranks} ranks cannot share out the model's {experts} experts; use a divisor of that.")


def _has_plan(config: Any) -> bool:
    from transformers.distributed import DistributedConfig

    return "ep_size" in {each.name for each in fields(DistributedConfig)} and bool(config.base_model_ep_plan)


def load(resolved: ResolvedConfig, source: ModelSource) -> Any:
    from transformers.distributed import DistributedConfig

    distribution = DistributedConfig(tp_size=resolved.ranks, ep_size=resolved.ranks, tp_plan={})
    return load_weights(source, getattr(torch, resolved.dtype), distributed_config=distribution)
