"""Works out whether a model and its KV cache fit in memory, before any weight is downloaded."""

from typing import NamedTuple

import psutil
import torch

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.profile import DeviceMemory

_GIB = 2**30
_WORKING_MEMORY = 1.1  # A model needs this many times its weights.
_FOUR_BIT_BYTES = 0.7  # For each parameter, with the scales and the embeddings.


class WeightSizes(NamedTuple):
    parameters: int  # Those that are loaded in the worker's data type. A quantized checkpoint's are expanded to it.
    kept_bytes: int = 0  # What the layers take that stay in a checkpoint's 8 bits.
    briefly_expanded: int = 0  # How many of those layers' parameters take their full size on the host, while they load.


def check_fit(resolved: ResolvedConfig, sizes: WeightSizes, free: int) -> tuple[int, bool]:
    """Return the bytes that each device needs, and whether the model fits without FP8 too."""
    part = _WORKING_MEMORY * _largest_part(resolved)
    share = sizes.parameters * part  # This device's parameters, counted with their working memory.
    original = share * getattr(torch, resolved.dtype).itemsize + sizes.kept_bytes * part
    needed = _needed_bytes(resolved, share, original, free)
    if needed > free:
        place = f"{resolved.device} of each rank" if resolved.ranks > 1 else resolved.device
        raise _too_large(resolved, needed, place, free, _remedy(resolved, share, original, free))
    if original <= free or not resolved.settings.fp8:
        return int(needed), True
    _check_calibration_on_host(resolved, original, free)
    return int(needed), False


def check_host_can_expand(resolved: ResolvedConfig, sizes: WeightSizes) -> None:
    """Refuse a quantized checkpoint that the host cannot expand for a card. Plain weights are mapped from files."""
    if resolved.expands_on_disk:
        return
    copies = resolved.ranks if resolved.loader == "experts" else 1  # Each such rank first loads the whole model.
    parameters = sizes.parameters * resolved.ranks + sizes.briefly_expanded * copies
    needed = parameters * getattr(torch, resolved.dtype).itemsize
    if needed > (free := psutil.virtual_memory().available):
        raise _too_large(resolved, needed, "host", free, f"a larger machine, or {option_set_to('engine', 'vllm')}")


def _largest_part(resolved: ResolvedConfig) -> float:
    """Return the largest fraction of the model that any device holds."""
    if resolved.embedding:
        return max(resolved.stage_layers) / sum(resolved.stage_layers)
    return 1 / resolved.ranks


def _needed_bytes(resolved: ResolvedConfig, share: float, original: float, free: int) -> float:
    """Return what the weights take in the form that is served. A CPU only simulates FP8, and expands 4-bit weights."""
    is_gaudi = resolved.device == "hpu"
    if resolved.loader == "gptq" or (resolved.is_four_bit and is_gaudi):
        return share * _FOUR_BIT_BYTES
    if resolved.settings.fp8:
        return original if resolved.device == "cpu" else share
    if resolved.loader == "offload":
        return min(original, offload_bytes(resolved.settings, free))
    return original


def _remedy(resolved: ResolvedConfig, share: float, original: float, free: int) -> str:
    """Return what to use for a model that does not fit."""
    is_plain = resolved.loader == "plain" and not resolved.settings.fp8
    is_held_whole = _needed_bytes(resolved, share, original, free) == original
    if resolved.dtype == "float32" and is_held_whole and original / 2 <= free:
        return option_set_to("dtype", "bfloat16")
    if resolved.is_expanded and resolved.device != "cpu" and resolved.loader != "offload":
        return (
            f"more cards with {option_name('tensor_parallel')}, or {option_set_to('engine', 'vllm')}, which may have "
            "kernels for this checkpoint"
        )
    if resolved.is_expanded and resolved.device == "cpu" and resolved.loader != "offload":
        return f"a larger machine, or {option_set_to('engine', 'vllm')}, which may have kernels for this checkpoint"
    if is_plain and resolved.device != "cpu" and share <= free and not resolved.keeps_fp8:
        return option_set_to("quantize", "fp8")
    if resolved.loader == "offload" and not resolved.settings.fp8:
        return f"a lower {option_name('offload_memory_bytes')}"
    if resolved.device != "cpu" and not (resolved.is_four_bit or resolved.embedding):
        return f"more cards with {option_name('tensor_parallel')}"
    if is_plain:
        return f"{option_name('disk_offload')}, a smaller model or a larger machine"
    return "a smaller model or a larger machine"


def _check_calibration_on_host(resolved: ResolvedConfig, original: float, free: int) -> None:
    """Refuse a model that fits on its card only in FP8, unless the host can measure the original."""
    if resolved.ranks > 1:
        place = f"{resolved.device} of each rank"
        raise _too_large(resolved, original, place, free, "more cards, since FP8 is calibrated on them")
    if resolved.settings.gaudi.use_flash_attention:
        raise Refused(
            f"{resolved.models.main.name} fits only in FP8, so it is calibrated on the host, which has no flash "
            f"attention; leave out {option_name('use_flash_attention')}."
        )
    host_free = psutil.virtual_memory().available
    if original > host_free and resolved.loader != "offload":
        raise _too_large(
            resolved,
            original,
            "host",
            host_free,
            f"{option_name('disk_offload')}, after `calibrate` on a larger machine",
        )


def offload_bytes(settings: WorkerSettings, free: int) -> int:
    return settings.loading.offload_memory_bytes or free // 3


def cache_bytes(
    settings: WorkerSettings, device: Device | type[Device], min_bytes: int, memory: DeviceMemory, working: int | None
) -> int:
    """Return the size of the KV cache, which must be at least `min_bytes`.

    `memory` is from when the device held only the model. `working` is what a step takes, if that is known.
    """
    free = memory.free
    share = settings.gpu_memory_utilization
    left = free
    if working is not None:
        share = share or device.memory_share
        left -= working + device.reserved_bytes
    if settings.kv_cache_memory_bytes:
        size = settings.kv_cache_memory_bytes
    elif share:
        size = max(0, min(left, int(share * memory.total) - memory.in_use - (working or 0)))
    else:
        size = max(0, int(left * device.cache_share))
    if size > free:
        raise Refused(
            f"{option_name('kv_cache_memory_bytes')} is {size:,}, but only {free:,} bytes are free; lower it."
        )
    if size < min_bytes:
        raise Refused(
            f"The KV cache would have {size:,} bytes and needs at least {min_bytes:,}; free some memory, raise "
            f"{option_name('gpu_memory_utilization')} or {option_name('kv_cache_memory_bytes')}, or lower "
            f"{option_name('max_model_len')}."
        )
    return size


def _too_large(resolved: ResolvedConfig, needed: float, place: str, free: int, remedy: str) -> Refused:
    form = f"in {resolved.dtype}"
    if resolved.quantization:
        kept = "FP8" if resolved.keeps_fp8 else "int8"
        form = f"once it is expanded to {resolved.dtype}" if resolved.is_expanded else f"in {kept} and {resolved.dtype}"
    return Refused(
        f"{resolved.models.main.name} needs about {needed / _GIB:,.1f} GiB of memory {form}, and the "
        f"{place} has {free / _GIB:,.1f} GiB free; use {remedy}."
    )
