"""Makes the plan from the models' configurations alone, or refuses what cannot work."""

import logging
from dataclasses import replace
from typing import Any

from warmbatch_worker.architectures import why_not_planned
from warmbatch_worker.checkpoints import embedding_layout
from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.checkpoints.unused_weights import check_has_no_head
from warmbatch_worker.config.capabilities import wants_encoder
from warmbatch_worker.config.engine_choice import check_encoder, choose_engine
from warmbatch_worker.config.resolved import Adaptation, ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.vllm.arguments import check_settings_for_vllm, command_line
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading import fit
from warmbatch_worker.loading.adapters import adaptation_of
from warmbatch_worker.loading.loaders import check_route, choose_route
from warmbatch_worker.loading.source import Models

log = logging.getLogger(__name__)

_COMPILED_CONTEXT = 4096  # Each doubling adds shapes, and time to every start.


def make_plan(models: Models, settings: WorkerSettings, device: Device) -> ResolvedConfig:
    config = loading.read_config(models.main)
    dtype = device.choose_dtype(settings.dtype, loading.checkpoint_dtype(config))
    plan = replace(outline(models, settings, device.name), dtype=str(dtype).removeprefix("torch."))
    if not plan.embedding:
        check_route(plan, device.name, config)
    device.check_libraries(plan)
    parameters = loading.count_parameters(models.main, config, bool(plan.embedding))
    if models.draft:
        parameters += loading.count_parameters(models.draft, loading.load_config(models.draft))
    weight_bytes, original_fits = fit.check_fit(plan, parameters, device)
    return replace(plan, weight_bytes=weight_bytes, original_fits=original_fits)


def outline(models: Models, settings: WorkerSettings, device: str) -> ResolvedConfig:
    """As much as can be said without the device itself: the engine, the context and the route."""
    if settings.engine == "vllm" and not wants_encoder(settings, is_encoder=False):
        return _for_vllm(models, settings, device)
    source, config = models.main, loading.read_config(models.main)
    if wants_encoder(settings, loading.is_encoder(config)):
        return _for_embeddings(models, settings, device, config)
    config = loading.load_config(source)
    engine = choose_engine(settings, models, device, config, loading.runs_own_code(source, config))
    context = loading.context_length(config, settings.max_model_len)
    if (device == "hpu" or settings.static_shapes) and not settings.max_model_len and context > _COMPILED_CONTEXT:
        log.info(f"Compiling for a context of {_COMPILED_CONTEXT:,} tokens; --max-model-len allows more.")
        context = _COMPILED_CONTEXT
    adaptation = adaptation_of(models, config)
    if adaptation.length > context // 2:
        raise Refused(
            f"The adapter takes {adaptation.length} of the context's {context} tokens; raise --max-model-len."
        )
    route = choose_route(models, settings, device, config)
    plan = ResolvedConfig(models, settings, engine, settings.dtype, context, route, adaptation)
    if models.draft:
        _check_draft(plan, device, loading.load_config(models.draft))
    return plan


def _check_draft(plan: ResolvedConfig, device: str, config: Any) -> None:
    settings = plan.settings
    others = {
        "static shapes": device == "hpu" or settings.static_shapes,
        "--tensor-parallel": plan.ranks > 1,
        "FP8": settings.fp8,
        "an adapter with virtual tokens": plan.virtual_tokens,
    }
    if other := next((name for name, is_given in others.items() if is_given), None):
        raise Refused(f"A draft model cannot be combined with {other}; use --speculate ngram.")
    if why_not_planned(config) or getattr(config, "quantization_config", None):
        raise Refused(f"--speculate needs an unquantized model that the planned engine runs, not {settings.speculate}.")
    if (positions := loading.context_length(config, None)) < plan.context:
        raise Refused(f"The draft model has {positions:,} positions; add --max-model-len {positions}.")


def _for_vllm(models: Models, settings: WorkerSettings, device: str) -> ResolvedConfig:
    """Which models it runs is for vLLM to say."""
    check_settings_for_vllm(settings, models, device)
    command_line(settings, models, device)
    config = loading.stock_config(models.main)
    check_has_no_head(models.main.name, config)
    context = loading.context_length(config.get_text_config(), settings.max_model_len)
    return ResolvedConfig(models, settings, "vllm", settings.dtype, context, "plain", Adaptation())


def _for_embeddings(models: Models, settings: WorkerSettings, device: str, config: Any) -> ResolvedConfig:
    embedding_layout.check_architecture(models.main.name, config)
    check_encoder(settings, device, config, models)
    layout = embedding_layout.read_layout(models.main, config)
    context = embedding_layout.context_length(layout, config, settings.max_model_len)
    return ResolvedConfig(
        models, settings, "encoder", settings.dtype, context, "encoder", Adaptation(), embedding=layout
    )
