"""The ways in which weights get into a model: this chooses one, checks that it suits the model, and takes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import modeling_utils

from warmbatch_worker.checkpoints.model import load_encoder, load_weights
from warmbatch_worker.checkpoints.source import Models, ModelSource, in_a_folder
from warmbatch_worker.config.resolved import Loader, ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import require, require_neural_compressor
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.planned.static.mixture import make_mixtures_static
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading import adapters, fit, row_adapters
from warmbatch_worker.loading.parallel import deepspeed_shards, expert_shards, native_shards
from warmbatch_worker.loading.quantization import four_bit
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.scratch import fresh_folder


def choose_loader(models: Models, settings: WorkerSettings, device: str, config: Any) -> Loader:
    load_format = settings.loading.load_format
    if getattr(config, "quantization_config", None):
        if load_format != "auto":
            return load_format
        # On CUDA the GPTQ libraries have kernels; elsewhere Neural Compressor is the one that is maintained.
        return "gptq" if device == "cuda" else "inc"
    if load_format != "auto":
        raise Refused(
            f"{option_name('load_format')} is for GPTQ checkpoints, which {models.main.name} is not; leave it out."
        )
    if models.inc_weights:
        return "inc-folder"
    if settings.loading.disk_offload:
        return "offload"
    if settings.enable_expert_parallel:
        return "experts"
    if settings.tensor_parallel > 1:
        return settings.parallel_strategy or "deepspeed"
    return "plain"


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
    """Return the weights that all ranks read. One rank downloads them and merges an adapter, to spare the host."""
    source = resolved.models.main
    if resolved.ranks == 1:
        return source
    if resolved.adaptation.style != "merged":
        return in_a_folder(source)
    folder = fresh_folder(resolved.settings.scratch_dir)
    adapters.adapt(load_weights(source, getattr(torch, resolved.dtype)), resolved).save_pretrained(folder)
    return ModelSource(source.name, source.version, folder)


def load_model(resolved: ResolvedConfig, source: ModelSource, device: Device, *, is_original: bool = False) -> Any:
    """Load this rank's model from the shared source. An original, which FP8 is measured on, is never offloaded."""
    dtype = getattr(torch, resolved.dtype)
    if resolved.loader == "encoder":
        return load_encoder(source, dtype)
    if resolved.is_four_bit:
        return four_bit.load(resolved)
    if resolved.loader == "offload" and not is_original:
        return _offloaded(resolved, device)
    if resolved.loader == "deepspeed":
        model = deepspeed_shards.load(resolved, source)
    elif resolved.loader == "native":
        model = native_shards.load(resolved, source)
    elif resolved.loader == "experts" and not resolved.has_static_mixtures:
        model = expert_shards.load(resolved, source)
    else:
        model = load_weights(source, dtype)
    if resolved.models.row_adapters:
        row_adapters.attach(model, resolved)
    is_merged_already = resolved.ranks > 1 and resolved.adaptation.style == "merged"
    if resolved.models.adapter and not is_merged_already:
        model = adapters.adapt(model, resolved)
    if resolved.has_static_mixtures:
        make_mixtures_static(model, device.rank, resolved.ranks)
    return model


def _offloaded(resolved: ResolvedConfig, device: Device) -> Any:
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
            model = load_weights(resolved.models.main, getattr(torch, resolved.dtype), **options)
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
