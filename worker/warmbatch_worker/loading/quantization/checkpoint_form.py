"""Decides whether a quantized checkpoint stays in 8 bits or is expanded, and whether its layers' inputs are rounded."""

import logging
from dataclasses import replace
from typing import Any

from warmbatch_worker.checkpoints.quantized.description import is_for_fp8_products, method_of
from warmbatch_worker.checkpoints.quantized.formats import format_of
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to

log = logging.getLogger(__name__)


def with_checkpoint_form(resolved: ResolvedConfig, config: Any) -> ResolvedConfig:
    """Add the form of a quantized checkpoint, supposing that a card can multiply in FP8."""
    name = resolved.models.main.name
    if (weight_format := format_of(name, config)) is None:
        return resolved
    resolved = replace(resolved, quantization=method_of(config))
    if resolved.settings.loading.load_format == "expanded":
        return resolved
    if lacking := weight_format.rounding_we_lack():
        raise Refused(
            f"{name} rounds {lacking}, which warmbatch cannot do; use {option_set_to('load_format', 'expanded')} to "
            f"run its weights without that, or {option_set_to('engine', 'vllm')}."
        )
    keeps_fp8 = is_for_fp8_products(config) and resolved.device != "cpu" and not _obstacle_to_8_bits(resolved)
    keeps_int8 = (
        weight_format.has_int8_products() and resolved.runs_cpu_kernels(config) and not _obstacle_to_8_bits(resolved)
    )
    rounds_inputs = weight_format.rounds_expanded_inputs()
    return replace(resolved, keeps_fp8=keeps_fp8, keeps_int8=keeps_int8, rounds_inputs=rounds_inputs)


def on_device(resolved: ResolvedConfig, device: Device) -> ResolvedConfig:
    """Expand the checkpoint after all if this device cannot multiply in FP8."""
    return replace(resolved, keeps_fp8=resolved.keeps_fp8 and device.fp8_support().product is not None)


def log_expansion(resolved: ResolvedConfig, config: Any) -> None:
    if not resolved.is_expanded or resolved.settings.loading.load_format == "expanded":
        return
    reason = "this device has no kernels for them"
    if is_for_fp8_products(config) and resolved.device != "cpu" and (obstacle := _obstacle_to_8_bits(resolved)):
        reason = f"they cannot stay in FP8 {obstacle}"
    log.info(f"The {resolved.quantization} weights are expanded to {resolved.dtype}, because {reason}.")


def _obstacle_to_8_bits(resolved: ResolvedConfig) -> str | None:
    if resolved.uses_optimum_habana:
        return "in optimum-habana"
    if resolved.runs_own_code:
        return "in a model's own code"
    if resolved.adaptation.style in ("merged", "layers"):
        return "with this kind of adapter"
    if resolved.loader == "offload":
        return f"with {option_name('disk_offload')}"
    if resolved.loader == "deepspeed":
        return "in DeepSpeed's layers"
    if resolved.loader == "experts" and not resolved.has_static_mixtures:
        return f"with {option_name('enable_expert_parallel')} without {option_name('static_shapes')}"
    return None
