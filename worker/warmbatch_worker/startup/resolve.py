"""Resolves a worker's settings against the models' configurations alone, or refuses what cannot work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from warmbatch_worker.architectures.encoder_support import RotaryLayer
from warmbatch_worker.architectures.table import encoder_support, why_not_planned
from warmbatch_worker.checkpoints import embedding_layout
from warmbatch_worker.checkpoints import model as checkpoint
from warmbatch_worker.checkpoints.quantized.description import is_gptq
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.checkpoints.unused_weights import check_has_no_head
from warmbatch_worker.config import rules
from warmbatch_worker.config.engine_choice import (
    check_encoder,
    check_vllm,
    choose_engine,
    is_for_embeddings,
    wants_encoder,
)
from warmbatch_worker.config.layer_partition import stage_layers
from warmbatch_worker.config.resolved import Adaptation, ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import check_conflicts
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.vllm.arguments import command_line
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.adapters import adaptation_of
from warmbatch_worker.loading.fit import WeightSizes, check_fit, check_host_can_expand
from warmbatch_worker.loading.images import vision_parameters
from warmbatch_worker.loading.loaders import check_loader, choose_loader
from warmbatch_worker.loading.quantization.checkpoint_form import log_expansion, on_device, with_checkpoint_form
from warmbatch_worker.loading.quantization.checkpoint_layers import CheckpointLayers
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.selfcheck.trial import why_trial_fails
from warmbatch_worker.startup.context import capped_context, check_sliding_window


def resolve_config(models: Models, settings: WorkerSettings, device: Device) -> ResolvedConfig:
    """Settle everything about a worker on this device, and check that its model fits."""
    config = checkpoint.read_config(models.main)
    resolved = on_device(resolve_without_device(models, settings, device.name), device)
    with _offering_vllm(models, settings, device.name):
        check_conflicts(resolved, rules.DEVICE_CONFLICTS)
        dtype = device.choose_dtype(resolved.dtype, checkpoint.checkpoint_dtype(config))
        resolved = replace(resolved, dtype=str(dtype).removeprefix("torch."))
        check_loader(resolved, config)
    device.check_libraries(resolved)
    log_expansion(resolved, config)
    resolved = with_weight_bytes(resolved, config, device.memory().free)
    if resolved.quantization and device.name != "cpu":
        check_host_can_expand(resolved, _weight_sizes(resolved, config))
    return resolved


def with_weight_bytes(resolved: ResolvedConfig, config: Any, free: int) -> ResolvedConfig:
    """Add what the weights take on each device, or refuse a model that needs more than the free bytes."""
    weight_bytes, original_fits = check_fit(resolved, _weight_sizes(resolved, config), free)
    return replace(resolved, weight_bytes=weight_bytes, original_fits=original_fits)


def _weight_sizes(resolved: ResolvedConfig, config: Any) -> WeightSizes:
    models = resolved.models
    parameters = checkpoint.count_parameters(models.main, config, as_encoder=bool(resolved.embedding))
    parameters += vision_parameters(resolved)
    if models.draft:
        parameters += checkpoint.count_parameters(models.draft, checkpoint.load_config(models.draft))
    if resolved.keeps_fp8 or resolved.keeps_int8:
        return CheckpointLayers(resolved).sizes(parameters)
    return WeightSizes(parameters)


def resolve_without_device(models: Models, settings: WorkerSettings, device: str) -> ResolvedConfig:
    """Settle what needs only the device's name: the engine, the context and the loader."""
    if settings.engine == "vllm" and not wants_encoder(settings, is_encoder=False):
        return _for_vllm(models, settings, device)
    config = checkpoint.read_config(models.main)
    if wants_encoder(settings, checkpoint.is_encoder(config)) or is_for_embeddings(models, settings):
        return _for_embeddings(models, settings, device, config)
    config = checkpoint.load_config(models.main)
    with _offering_vllm(models, settings, device):
        return _for_generation(models, settings, device, config)


@contextmanager
def _offering_vllm(models: Models, settings: WorkerSettings, device: str) -> Iterator[None]:
    """Make a refusal name the vllm engine, if that takes the same model and options."""
    try:
        yield
    except Refused as refusal:
        if "vllm" not in str(refusal) and suits_vllm(models, settings, device):
            refusal.args = (f"{refusal} Or use {option_set_to('engine', 'vllm')}, if vLLM has this model.",)
        raise


def suits_vllm(models: Models, settings: WorkerSettings, device: str) -> bool:
    """Return whether the vllm engine takes these options. Only vLLM itself can tell whether it has the model."""
    try:
        if is_for_embeddings(models, settings):
            return False
        _for_vllm(models, replace(settings, engine="vllm"), device)
    except Refused:
        return False
    heads = getattr(checkpoint.read_config(models.main), "num_attention_heads", settings.tensor_parallel)
    return heads % settings.tensor_parallel == 0  # vLLM copies KV heads to spare ranks, but not these.


def _for_generation(models: Models, settings: WorkerSettings, device: str, config: Any) -> ResolvedConfig:
    runs_own_code = checkpoint.runs_own_code(models.main, config)
    context = capped_context(checkpoint.context_length(config, settings.max_model_len), settings, device)
    adaptation = adaptation_of(models, config)
    trial = partial(_why_trial_fails, config, context, adaptation, device, settings)
    engine = choose_engine(settings, models, device, config, runs_own_code, trial)
    if adaptation.length > context // 2:
        raise Refused(
            f"The adapter takes {adaptation.length} of the context's {context} tokens; raise "
            f"{option_name('max_model_len')}."
        )
    resolved = ResolvedConfig(
        models=models,
        settings=settings,
        device=device,
        engine=engine,
        dtype=settings.dtype,
        context=context,
        loader=choose_loader(models, settings, device, engine, config),
        adaptation=adaptation,
        runs_own_code=runs_own_code,
    )
    resolved = with_checkpoint_form(resolved, config)
    check_conflicts(resolved, rules.CONFLICTS)
    check_sliding_window(resolved, config)
    if models.draft:
        _check_draft_model(resolved, checkpoint.load_config(models.draft))
    return resolved


def _why_trial_fails(
    config: Any, context: int, adaptation: Adaptation, device: str, settings: WorkerSettings
) -> str | None:
    if adaptation.style not in ("none", "merged"):
        return f"it takes no adapter with tokens or layers of its own for {config.model_type} models"
    return why_trial_fails(config, context, device, has_static_shapes=device == "hpu" or bool(settings.static_shapes))


def _check_draft_model(resolved: ResolvedConfig, config: Any) -> None:
    if why_not_planned(config) or is_gptq(config):
        raise Refused(
            f"{option_name('speculate')} needs a type that the planned engine lists, and no GPTQ weights, unlike "
            f"{resolved.settings.speculate}."
        )
    positions = checkpoint.context_length(config, None)
    if positions < resolved.context:
        raise Refused(f"The draft model has {positions:,} positions; add {option_set_to('max_model_len', positions)}.")


def _for_vllm(models: Models, settings: WorkerSettings, device: str) -> ResolvedConfig:
    """Check the options, but not the architecture, since it is for vLLM to say which models it runs."""
    check_vllm(settings, models, device)
    command_line(settings, models, device)  # It refuses --vllm-args that repeat our own.
    config = checkpoint.read_hf_config(models.main)
    check_has_no_head(models.main.name, config)
    context = checkpoint.context_length(config.get_text_config(), settings.max_model_len)
    return ResolvedConfig(
        models=models,
        settings=settings,
        device=device,
        engine="vllm",
        dtype=settings.dtype,
        context=capped_context(context, settings, device),
        loader="plain",
    )


def _for_embeddings(models: Models, settings: WorkerSettings, device: str, config: Any) -> ResolvedConfig:
    embedding_layout.check_architecture(models.main.name, config, settings.task)
    check_encoder(settings, models, device, config)
    layout = embedding_layout.read_layout(models.main, config)
    if settings.task != "auto" and (reason := layout.why_not(settings.task)):
        raise Refused(f"{models.main.name} {reason}.")
    context = embedding_layout.context_length(layout, config, settings.max_model_len)
    if isinstance(encoder_support(config).layer, RotaryLayer):  # These are the types with very long contexts.
        context = capped_context(context, settings, device)
    # A score is compared with a threshold and with other scores, and bfloat16 would move it in the second digit.
    needs_float32 = layout.classifier and (settings.dtype, device) == ("auto", "cpu")
    return ResolvedConfig(
        models=models,
        settings=settings,
        device=device,
        engine="encoder",
        dtype="float32" if needs_float32 else settings.dtype,
        context=context,
        loader="encoder",
        embedding=layout,
        stage_layers=stage_layers(config.num_hidden_layers, settings.pipeline_parallel, settings.layer_partition),
    )
