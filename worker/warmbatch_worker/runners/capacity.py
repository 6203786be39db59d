"""Works out how many rows run together, by the model runners' own sizing. It needs neither weights nor a device."""

import math
from typing import Any

from warmbatch_worker.checkpoints.model import load_config
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.padded.generator import allows_padding
from warmbatch_worker.engines.planned.window_cache import WindowCache
from warmbatch_worker.engines.planned.windows import LayerGroups, layer_windows
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.runners import padded_sizing
from warmbatch_worker.runners.cache_size import planned_cache_size


def rows_that_fit(
    config: Any, resolved: ResolvedConfig, device: type[Device], empty: DeviceMemory, prompt: int, answer: int
) -> int:
    """Return how many rows of these lengths run together if they share no prefix. Raise `Refused` if no cache fits.

    `empty` is the device's memory before the model is loaded.
    """
    weights = resolved.weight_bytes
    in_use = empty.in_use + weights
    memory = DeviceMemory(in_use=in_use, peak=in_use, free=empty.free - weights, total=empty.total)
    if resolved.uses_optimum_habana:
        return padded_sizing.rows_in_batch(config, resolved, empty.total, prompt, answer)
    if resolved.engine == "padded":
        decoding = resolved.settings.decoding
        if not allows_padding(decoding, config) or resolved.runs_own_code:
            return 1
        limits = padded_sizing.growing_limits(config, resolved, decoding, device, memory)
        return padded_sizing.most_rows(limits, prompt, answer)
    draft = load_config(resolved.models.draft) if resolved.models.draft else None
    cache = planned_cache_size(config, resolved, device, memory, draft)
    row_blocks = math.ceil((resolved.virtual_tokens + prompt + answer) / cache.block_size)
    rows = (cache.blocks - 1) // row_blocks  # One block is kept for copies.
    groups = LayerGroups.of(layer_windows(config, resolved.context))
    if groups.has_windows and draft is None and not device.has_static_shapes(resolved.settings):
        longest = WindowCache(cache.blocks, cache.block_size, groups).longest_sequence
        if rows:  # The row that comes last needs all its blocks for a moment.
            held = _blocks_held(groups, row_blocks, min(prompt, answer), cache.block_size)
            rows = 1 + math.floor((cache.blocks - 1 - row_blocks) / held)
        elif row_blocks * cache.block_size <= longest(device.step_tokens(resolved.settings)):
            rows = 1
    return min(resolved.settings.max_num_seqs, rows)


def _blocks_held(groups: LayerGroups, row_blocks: int, kept_tokens: int, block_size: int) -> float:
    """Return the memory, in whole blocks, of a row that keeps its own window and the one at the end of its prompt."""
    window = max(each.size for each in groups.windows)
    windowed = min(row_blocks, math.ceil((window + min(window, kept_tokens)) / block_size) + 3)
    return (row_blocks * groups.full_count + windowed * (groups.count - groups.full_count)) / groups.count
