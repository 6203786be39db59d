"""The ways that weights get into a model: which one applies, what it cannot be combined with, and taking it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import modeling_utils

from warmbatch_worker.checkpoints.model import load_encoder, load_weights, runs_own_code
from warmbatch_worker.config.resolved import ResolvedConfig, Route
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import require
from warmbatch_worker.devices.base import Device
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading import adapters, fit, row_adapters
from warmbatch_worker.loading.parallel import deepspeed_shards, expert_shards, native_shards
from warmbatch_worker.loading.quantization import four_bit
from warmbatch_worker.loading.source import SKELETON, Models, ModelSource, in_a_folder
from warmbatch_worker.scratch import fresh_folder

_CAUSES = {"offload": "--disk-offload", "inc-folder": "--inc-weights"}


def choose_route(models: Models, settings: WorkerSettings, device: str, config: Any) -> Route:
    asked = settings.loading.load_format
    if getattr(config, "quantization_config", None):
        # On CUDA the GPTQ libraries have kernels; elsewhere Neural Compressor is the one that is maintained.
        return asked if asked != "auto" else "gptq" if device == "cuda" else "inc"
    if asked != "auto":
        raise Refused(f"--load-format is for GPTQ checkpoints, which {models.main.name} is not; leave it out.")
    if models.inc_weights:
        return "inc-folder"
    if settings.loading.disk_offload:
        return "offload"
    if settings.enable_expert_parallel:
        return "experts"
    return "plain" if settings.tensor_parallel == 1 else settings.parallel_strategy or "deepspeed"


def check_route(plan: ResolvedConfig, device: str, config: Any) -> None:
    models, settings = plan.models, plan.settings
    if models.row_adapters:
        row_adapters.check(plan)
    if settings.takes_new_weights:
        check_takes_new_weights(plan, config)
    if plan.is_four_bit or plan.route == "offload":
        others = {
            "an adapter": models.adapter,
            "--assistant-model": models.assistant,
            "--tensor-parallel": plan.ranks > 1,
            "--inc-weights": models.inc_weights and plan.route != "inc-folder",
            "--disk-offload": settings.loading.disk_offload and plan.is_four_bit,
            "FP8": settings.fp8 and plan.is_four_bit,
        }
        if other := next((name for name, is_given in others.items() if is_given), None):
            raise Refused(f"{_CAUSES.get(plan.route, 'A 4-bit model')} and {other} cannot be combined; leave one out.")
    if plan.is_four_bit:
        four_bit.check(plan, device, config)
    elif plan.route == "offload":
        if device == "hpu" and not settings.fp8:
            raise Refused("On Gaudi, --disk-offload only spares the host while FP8 converts; add --quantize fp8.")
        if device == "cuda" and settings.static_shapes:
            raise Refused("A CUDA graph cannot read weights from disk; leave out --static-shapes or --disk-offload.")
        require("accelerate", "--disk-offload", "offload")
    elif plan.route == "experts":
        expert_shards.check(plan, config)
    elif plan.ranks > 1:
        if plan.adaptation.style in ("prefix", "layers") or runs_own_code(models.main, config):
            part = "a model's own code" if plan.adaptation.style == "none" else "this kind of adapter"
            raise Refused(f"--tensor-parallel cannot split {part}; leave it out.")
        (deepspeed_shards if plan.route == "deepspeed" else native_shards).check(plan, device, config)
        _check_heads(config, plan.ranks)


def check_takes_new_weights(plan: ResolvedConfig, config: Any) -> None:
    obstacles = {
        "FP8, whose scales were measured on the old ones": plan.settings.fp8,
        "an embedding model": plan.embedding,
        "4-bit weights": plan.is_four_bit,
        "--disk-offload": plan.route == "offload",
        "--enable-expert-parallel": plan.route == "experts",
        "an adapter that cannot be merged": plan.adaptation.style not in ("none", "merged"),
        "a model's own code": runs_own_code(plan.models.main, config),
        "--tensor-parallel if it starts without any": plan.ranks > 1 and plan.models.main.kind == SKELETON,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise Refused(f"A worker cannot take new weights with {obstacle}; start one for each set of weights.")


def shared_source(plan: ResolvedConfig) -> ModelSource:
    """The weights that all ranks read. One of them downloads those and merges an adapter, which spares the host."""
    source = plan.models.main
    if plan.ranks == 1:
        return source
    if plan.adaptation.style != "merged":
        return in_a_folder(source)
    folder = fresh_folder(plan.settings.scratch_dir)
    adapters.adapt(load_weights(source, getattr(torch, plan.dtype)), plan).save_pretrained(folder)
    return ModelSource(source.name, source.version, folder)


def load_model(plan: ResolvedConfig, source: ModelSource, device: Device, *, is_original: bool = False) -> Any:
    """`source` is the shared one. An original that FP8 is measured on must have all its weights at hand."""
    dtype = getattr(torch, plan.dtype)
    if plan.route == "encoder":
        return load_encoder(source, dtype)
    if plan.is_four_bit:
        return four_bit.load(plan, device.name)
    if plan.route == "offload" and not is_original:
        return _offloaded(plan, device)
    if plan.route == "deepspeed":
        model = deepspeed_shards.load(plan, source, device.name)
    elif plan.route == "native":
        model = native_shards.load(plan, source, device.name)
    elif plan.route == "experts":
        model = expert_shards.load(plan, source)
    else:
        model = load_weights(source, dtype)
    if plan.models.row_adapters:
        row_adapters.attach(model, plan)
    is_merged_already = plan.ranks > 1 and plan.adaptation.style == "merged"
    return adapters.adapt(model, plan) if plan.models.adapter and not is_merged_already else model


def _offloaded(plan: ResolvedConfig, device: Device) -> Any:
    """The first layers stay in memory. Each of the others is read for every step."""
    settings, is_on_card = plan.settings, device.name == "cuda"
    budget = fit.offload_bytes(
        settings, device.memory().free if device.name != "hpu" else psutil.virtual_memory().available
    )
    folder = fresh_folder(settings.scratch_dir)
    limits = {torch.cuda.current_device(): budget, "cpu": 0} if is_on_card else {"cpu": budget}
    options = {"device_map": "sequential", "max_memory": limits, "offload_folder": folder}
    too_little = Refused(
        f"{budget:,} bytes do not hold the embeddings and one layer of {plan.models.main.name}; raise "
        "--offload-memory-bytes."
    )
    try:
        with _files_unmapped():
            model = load_weights(plan.models.main, getattr(torch, plan.dtype), **options)
    except Refused as error:
        raise too_little if "whole model to the disk" in str(error) else error from None
    if model.get_input_embeddings().weight.is_meta:
        raise too_little
    return model


@contextmanager
def _files_unmapped() -> Iterator[None]:
    """Transformers 5 maps all files at once, and a limit such as `ulimit -d` counts that as memory in use."""
    opener = modeling_utils.safe_open

    def read_plainly(*arguments: Any, **options: Any) -> Any:
        return opener(*arguments, **options | ({"backend": "pread"} if "backend" in options else {}))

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
                f"--tensor-parallel {ranks} cannot share out the model's {count} heads; use a divisor of that."
            )
