"""Whether a model and its cache fit in memory, known before any weight is downloaded."""

import psutil
import torch

from warmbatch_worker.devices.base import Device
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ModelSource
from warmbatch_worker.settings import WorkerSettings

_GIB = 2**30
_WORKING_MEMORY = 1.1  # A model needs this many times its weights.


def check_fit(
    source: ModelSource, parameters: int, dtype: torch.dtype, device: Device, settings: WorkerSettings
) -> bool:
    """Returns whether the model fits without FP8 too."""
    original, free = parameters * dtype.itemsize * _WORKING_MEMORY, device.memory().free
    in_fp8 = parameters * _WORKING_MEMORY if device.name == "hpu" else original  # A CPU only simulates it.
    if original <= free:
        return True
    name, place, needed = str(dtype).removeprefix("torch."), device.name, original
    remedy = "--dtype bfloat16" if dtype == torch.float32 and original / 2 <= free else None
    if in_fp8 <= free and not settings.fp8:
        remedy = remedy or "--quantize fp8"
    elif in_fp8 <= free:
        if settings.gaudi.use_flash_attention:
            raise Refused(
                f"{source.name} fits only in FP8, so it is calibrated on the host, which has no flash attention; leave "
                "out --use-flash-attention."
            )
        place, free = "host", psutil.virtual_memory().available
        if original <= free:
            return False
    raise Refused(
        f"{source.name} needs about {needed / _GIB:,.1f} GiB of memory in {name}, and the {place} has "
        f"{free / _GIB:,.1f} GiB free; use {remedy or 'a smaller model or a larger machine'}."
    )


def cache_bytes(settings: WorkerSettings, device: Device, least: int) -> int:
    free = device.memory().free
    size = settings.kv_cache_memory_bytes or int(free * device.cache_share)
    if size > free:
        raise Refused(f"--kv-cache-memory-bytes is {size:,}, but only {free:,} bytes are free; lower it.")
    if size < least:
        raise Refused(
            f"The KV cache would have {size:,} bytes and needs at least {least:,}; free some memory, raise "
            "--kv-cache-memory-bytes or lower --max-model-len."
        )
    return size
