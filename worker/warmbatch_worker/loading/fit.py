"""Whether a model and its cache fit in memory, known before any weight is downloaded."""

import psutil
import torch

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.errors import Refused
from warmbatch_worker.profile import DeviceMemory

_GIB = 2**30
_WORKING_MEMORY = 1.1  # A model needs this many times its weights.
_FOUR_BIT_BYTES = 0.7  # For each parameter, with the scales and the embeddings.


def check_fit(plan: ResolvedConfig, parameters: int, device: Device) -> tuple[int, bool]:
    """Returns the bytes that each device needs, and whether the model fits without FP8 too."""
    settings, name, free = plan.settings, plan.models.main.name, device.memory().free
    share = parameters * _WORKING_MEMORY * settings.data_parallel / plan.ranks
    needed = original = share * getattr(torch, plan.dtype).itemsize
    has_fp8 = device.name == "hpu"  # A CPU only simulates it.
    if plan.route == "gptq" or (plan.is_four_bit and device.name == "hpu"):
        needed = share * _FOUR_BIT_BYTES
    elif settings.fp8:
        needed = share if has_fp8 else original
    elif plan.route == "offload":
        needed = min(original, offload_bytes(settings, free))
    if needed > free:
        is_plain = plan.route == "plain" and not settings.fp8
        remedies = {
            "--dtype bfloat16": plan.dtype == "float32" and needed == original and original / 2 <= free,
            "--quantize fp8": is_plain and has_fp8 and share <= free,
            "a lower --offload-memory-bytes": plan.route == "offload" and not settings.fp8,
            "more cards with --tensor-parallel": device.name != "cpu" and not (plan.is_four_bit or plan.embedding),
            "--disk-offload, a smaller model or a larger machine": is_plain,
        }
        remedy = next((remedy for remedy, helps in remedies.items() if helps), "a smaller model or a larger machine")
        raise _too_large(plan, needed, device.name + " of each rank" * (plan.ranks > 1), free, remedy)
    if original <= free or not settings.fp8:
        return int(needed), True
    if plan.ranks > 1:
        raise _too_large(plan, original, "hpu of each rank", free, "more cards, since FP8 is calibrated on them")
    if settings.gaudi.use_flash_attention:
        raise Refused(
            f"{name} fits only in FP8, so it is calibrated on the host, which has no flash attention; leave out "
            "--use-flash-attention."
        )
    if original > (host := psutil.virtual_memory().available) and plan.route != "offload":
        raise _too_large(plan, original, "host", host, "--disk-offload, after `calibrate` on a larger machine")
    return int(needed), False


def offload_bytes(settings: WorkerSettings, free: int) -> int:
    return settings.loading.offload_memory_bytes or free // 3


def cache_bytes(settings: WorkerSettings, device: Device, least: int, memory: DeviceMemory, working: int | None) -> int:
    """`memory` is from when the device held only the model. `working` is what a step takes, if that was measured."""
    free, share = memory.free, settings.gpu_memory_utilization
    if working is not None:
        share = share or device.memory_share
    left = free - (working or 0)
    size = min(left, int(share * memory.total) - memory.in_use - (working or 0)) if share else left * device.cache_share
    size = settings.kv_cache_memory_bytes or max(0, int(size))
    if size > free:
        raise Refused(f"--kv-cache-memory-bytes is {size:,}, but only {free:,} bytes are free; lower it.")
    if size < least:
        raise Refused(
            f"The KV cache would have {size:,} bytes and needs at least {least:,}; free some memory, raise "
            "--gpu-memory-utilization or --kv-cache-memory-bytes, or lower --max-model-len."
        )
    return size


def _too_large(plan: ResolvedConfig, needed: float, place: str, free: int, remedy: str) -> Refused:
    return Refused(
        f"{plan.models.main.name} needs about {needed / _GIB:,.1f} GiB of memory in {plan.dtype}, and the {place} has "
        f"{free / _GIB:,.1f} GiB free; use {remedy}."
    )
