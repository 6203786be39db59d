"""Works out how many blocks the planned engine's KV cache gets."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from warmbatch_worker.config.resolved import Adaptation, ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE, CacheShape
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic
from warmbatch_worker.engines.planned.cpu.paged import PagedAttention
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.windows import LayerGroups, layer_windows
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.runners.step_memory import estimated_working_bytes


class CacheSize(NamedTuple):
    blocks: int
    block_size: int  # Tokens.
    block_bytes: int  # On each device.


def planned_cache_size(
    config: Any, resolved: ResolvedConfig, device: Device | type[Device], memory: DeviceMemory, draft: Any = None
) -> CacheSize:
    """Return the cache that a worker would allocate, without weights or a device. Raise `Refused` if none fits.

    `memory` is the device's while it holds only the weights. A step's memory is estimated, never measured.
    `draft` is the configuration of a draft model, which gets as many blocks.
    """
    block_size = STATIC_BLOCK_SIZE if device.has_static_shapes(resolved.settings) else BLOCK_SIZE
    block_bytes = _block_bytes(config, resolved, block_size)
    if draft is not None:
        block_bytes += _block_bytes(draft, replace(resolved, loader="plain", adaptation=Adaptation()), block_size)
    working = estimated_working_bytes(config, resolved, device) if takes_share(resolved, device) else None
    return CacheSize(count_blocks(resolved, device, memory, block_size, block_bytes, working), block_size, block_bytes)


def _block_bytes(config: Any, resolved: ResolvedConfig, block_size: int) -> int:
    shape = CacheShape.of(config, resolved.attention_ranks)
    groups = LayerGroups.of(layer_windows(config, resolved.context))
    dtype: torch.dtype = getattr(torch, resolved.dtype)
    is_fp8 = resolved.settings.kv_cache_dtype == "fp8" or resolved.calibrates_cache
    if resolved.runs_cpu_kernels(config):
        # The CPU's kernels pad to the processor's vectors, so their own empty cache is asked.
        return PagedAttention(shape, groups, Arithmetic.of(dtype, threads=1), is_fp8).block_bytes
    if block_size != STATIC_BLOCK_SIZE:
        shape = replace(shape, layers=groups.layers)
    return block_size * shape.token_values * (1 if is_fp8 else dtype.itemsize)


def takes_share(resolved: ResolvedConfig, device: Device | type[Device]) -> bool:
    """Return whether the cache gets what the model and a step leave of a share of the device's memory."""
    settings = resolved.settings
    return bool(settings.gpu_memory_utilization or device.memory_share) and not settings.kv_cache_memory_bytes


def count_blocks(
    resolved: ResolvedConfig,
    device: Device | type[Device],
    memory: DeviceMemory,
    block_size: int,
    block_bytes: int,
    working: int | None,
) -> int:
    """Return as many blocks as fit beside a step's `working` bytes, up to what a full batch can use."""
    settings = resolved.settings
    fitting = cache_bytes(settings, device, 2 * block_bytes, memory, working) // block_bytes
    return min(fitting, (settings.max_num_seqs + 1) * (resolved.context // block_size + 2))
