"""One rank's share of a mixture's experts, by transformers' own plan. Every rank has all the rest."""

from dataclasses import fields
from importlib.metadata import version
from typing import Any

import torch

from warmbatch_worker.architectures import architecture_of, model_types
from warmbatch_worker.checkpoints.model import load_weights
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ModelSource


def check(plan: ResolvedConfig, config: Any) -> None:
    from transformers.distributed import DistributedConfig

    if not architecture_of(config).is_mixture:
        mixtures = model_types(lambda each: each.is_mixture)
        raise Refused(f"--enable-expert-parallel is for {', '.join(mixtures)}, not {config.model_type}; leave it out.")
    if "ep_size" not in {each.name for each in fields(DistributedConfig)} or not config.base_model_ep_plan:
        raise Refused(
            f"--enable-expert-parallel needs a later transformers than {version('transformers')}; upgrade it."
        )
    if plan.models.adapter:
        raise Refused("--enable-expert-parallel and an adapter cannot be combined; merge the adapter first.")
    if (experts := config.num_experts) % plan.ranks:
        raise Refused(f"{plan.ranks} ranks cannot share out the model's {experts} experts; use a divisor of that.")


def load(plan: ResolvedConfig, source: ModelSource) -> Any:
    from transformers.distributed import DistributedConfig

    spread = DistributedConfig(tp_size=plan.ranks, ep_size=plan.ranks, tp_plan={})
    return load_weights(source, getattr(torch, plan.dtype), distributed_config=spread)
