"""The ways in which weights get into a model: this chooses one, checks that it suits the model, and takes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import modeling_utils

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.checkpoints.model import load_encoder, load_weights, quantized_weights
from warmbatch_worker.checkpoints.quantized.description import is_for_fp8_products, is_gptq, method_of
from warmbatch_worker.checkpoints.quantized.formats import FORMATS
from warmbatch_worker.checkpoints.source import Models, ModelSource, in_a_folder
from warmbatch_worker.config.resolved import Loader, ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import require_neural_compressor
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.planned.static.mixture import make_mixtures_static
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.loading import adapters, fit, row_adapters
from warmbatch_worker.loading.parallel import deepspeed_shards, expert_shards, native_shards
from warmbatch_worker.loading.quantization import four_bit
from warmbatch_worker.loading.quantization.checkpoint_layers import CheckpointLayers
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.scratch import fresh_folder


def choose_loader(models: Models, settings: WorkerSettings, device: str, engine: str, config: Any) -> Loader:
    load_format = settings.loading.load_format
    _check_load_format(models.main.name, load_format, config)
    if is_gptq(config):
        if load_format in ("gptq", "inc"):
            return load_format
        # On CUDA the GPTQ libraries have kernels; elsewhere Neural Compressor is the one that is maintained.
        return "gptq" if device == "cuda" else "inc"
    if models.inc_weights:
        return "inc-folder"
    if settings.loading.disk_offload:
        return "offload"
    if settings.enable_expert_parallel:
        return "experts"
    if settings.tensor_parallel > 1:
        # DeepSpeed's layers cannot hold a checkpoint's FP8.
        may_keep_fp8 = is_for_fp8_products(config) and load_format == "auto" and device != "cpu"
        is_native = may_keep_fp8 and architecture_of(config).native_tensor_parallel and engine == "planned"
        return settings.parallel_strategy or ("native" if is_native else "deepspeed")
    return "plain"


def _check_load_format(name: str, load_format: str, config: Any) -> None:
    if load_format in ("gptq", "inc") and not is_gptq(config):
        raise Refused(
            f"{option_set_to('load_format', load_format)} is for GPTQ checkpoints, which {name} is not; leave it out."
        )
    if load_format == "expanded" and method_of(config) not in FORMATS:
        raise Refused(
            f"{option_set_to('load_format', 'expanded')} is for checkpoints in {', '.join(FORMATS)}, which {name} is "
            "not; leave it out."
        )


def check_loader(resolved: ResolvedConfig, config: Any) -> None:
    """Refuse a model that the loader cannot read or split, and a loader whose libraries are missing."""
    if resolved.settings.fp8 and resolved.device != "cuda":
        require_neural_compressor()
    if resolved.models.row_adapters:
        row_adapters.check(resolved)
    if resolved.is_four_bit:
        four_bit.check(resolved, config)
    elif resolved.loader == "offload":
        require("accelerate", option_name("disk_offload"), "offload")
    elif resolved.loader == "experts":
        expert_shards.check(resolved, config)
    elif resolved.loader == "deepspeed":
        deepspeed_shards.check(config)
        _check_heads(config, resolved.ranks)
    elif resolved.loader == "native":
        native_shards.check(resolved, config)
        _check_heads(config, resolved.ranks)


def shared_source(resolved: ResolvedConfig) -> ModelSource:
    """Return the weights that all ranks read. One rank downloads, expands and merges them, to spare the host."""
    source = resolved.models.main
    dtype = getattr(torch, resolved.dtype)
    if resolved.ranks > 1 and resolved.adaptation.style == "merged":
        folder = fresh_folder(resolved.settings.scratch_dir)
        adapters.adapt(load_weights(source, dtype), resolved).save_pretrained(folder)
        return ModelSource(source.name, source.version, folder)
    if resolved.expands_on_disk and (weights := quantized_weights(source)):
        return weights.save_expanded(fresh_folder(resolved.settings.scratch_dir), dtype)
    return in_a_folder(source) if resolved.ranks > 1 else source


def load_model(resolved: ResolvedConfig, source: ModelSource, device: Device, *, is_original: bool = False) -> Any:
    """Load this rank's model from the shared source. An original, which FP8 is measured on, is never offloaded."""
    if resolved.loader == "encoder":
        return load_encoder(source, getattr(torch, resolved.dtype))
    if resolved.is_four_bit:
        return four_bit.load(resolved)
    layers = CheckpointLayers(resolved) if resolved.rounds_to_8_bits else None
    unread = layers.find() if layers else set()
    if resolved.loader == "offload" and not is_original:
        model = _offloaded(resolved, source, device)
    else:
        model = _adapted(_share_of_rank(resolved, source, device.rank, unread), resolved)
        if resolved.has_static_mixtures:
            make_mixtures_static(model, device.rank, resolved.ranks)
    if layers:
        layers.install(model, device.rank, device.fp8_support())
    return model


def _share_of_rank(resolved: ResolvedConfig, source: ModelSource, rank: int, unread: set[str]) -> Any:
    if resolved.loader == "deepspeed":
        return deepspeed_shards.load(resolved, source)
    if resolved.loader == "experts" and not resolved.has_static_mixtures:
        return expert_shards.load(resolved, source)
    # It is mapped from the files, so the ranks share its memory.
    model = load_weights(source, getattr(torch, resolved.dtype), unread=unread)
    return native_shards.split(model, resolved, source, rank) if resolved.loader == "native" else model


def _adapted(model: Any, resolved: ResolvedConfig) -> Any:
    if resolved.models.row_adapters:
        row_adapters.attach(model, resolved)
    is_merged_already = resolved.ranks > 1 and resolved.adaptation.style == "merged"
    if resolved.models.adapter and not is_merged_already:
        return adapters.adapt(model, resolved)
    return model


def _offloaded(resolved: ResolvedConfig, source: ModelSource, device: Device) -> Any:
    """Load the first layers into memory. Each of the others is read from disk for every step."""
    settings = resolved.settings
    free = device.memory().free
    if device.name == "hpu":  # The weights go to the host first, and FP8 shrinks them on their way to the card.
        on_host = psutil.virtual_memory().available
        free = on_host if settings.fp8 else min(on_host, free)
    budget = fit.offload_bytes(settings, free)
    folder = fresh_folder(settings.scratch_dir)
    limits = {torch.cuda.current_device(): budget, "cpu": 0} if device.name == "cuda" else {"cpu": budget}
    options = {"device_map": "sequential", "max_memory": limits, "offload_folder": folder}
    too_little = Refused(
        f"{budget:,} bytes do not hold the embeddings and one layer of {resolved.models.main.name}; raise "
        f"{option_name('offload_memory_bytes')}."
    )
    try:
        with _files_unmapped():
            model = load_weights(source, getattr(torch, resolved.dtype), **options)
    except Refused as error:
        if "whole model to the disk" in str(error):  # Accelerate raises a plain ValueError for it.
            raise too_little from None
        raise
    if model.get_input_embeddings().weight.is_meta:
        raise too_little
    return model


@contextmanager
def _files_unmapped() -> Iterator[None]:
    """Keep transformers 5 from mapping all files at once, which a limit such as `ulimit -d` counts as memory."""
    opener = modeling_utils.safe_open

    def read_plainly(*arguments: Any, **options: Any) -> Any:
        if "backend" in options:
            options["backend"] = "pread"
        return opener(*arguments, **options)

    modeling_utils.safe_open = read_plainly
    try:
        yield
    finally:
        modeling_utils.safe_open = opener


def _check_heads(config: Any, ranks: int) -> None:
    heads = config.num_attention_heads
    for count in (heads, getattr(config, "num_key_value_heads", None) or heads):
        if count % ranks:
            raise Refused(
                f"{option_set_to('tensor_parallel', ranks)} cannot share out the model's {count} heads; use a divisor "
                "of that."
            )
