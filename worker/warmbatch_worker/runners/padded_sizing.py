"""Sizes the padded engine's batches. It needs neither weights nor a device, so `doctor` and `plan` use it too."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.checkpoints.model import position_limit
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions, WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.gaudi.device import Hpu
from warmbatch_worker.engines.padded.footprint import Footprint
from warmbatch_worker.engines.padded.gaudi_options import fused_attention, trims_logits, uses_slots
from warmbatch_worker.engines.padded.generator import allows_padding
from warmbatch_worker.engines.padded.shapes import BatchShape, ShapeLimits, fixed_shapes
from warmbatch_worker.engines.padded.slots.shapes import SlotLimits, SlotShapes
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.fit import cache_bytes
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import DeviceMemory

_PREFILL_TOKENS = 2048  # Longer passes spend ever more on attention between prompts, which is masked.
_UNRESUMABLE_ANSWER = 1024
_KEPT_SHARE = 2 / 3  # Under `generate()`, what graphs may keep of the budget. The running batch has the rest.


def rows_in_batch(config: Any, resolved: ResolvedConfig, card_bytes: int, prompt: int, answer: int) -> int:
    """Return how many rows of these lengths run together on an empty Gaudi card, or 0 if such a row is too long."""
    weights = resolved.weight_bytes
    memory = DeviceMemory(in_use=weights, peak=weights, free=card_bytes - weights, total=card_bytes)
    decoding = resolved.settings.decoding
    support = architecture_of(config).gaudi
    footprint = footprint_of(config, resolved, has_fp8_cache=bool(resolved.settings.fp8) and support.reuse_cache)
    longest_prompt, longest_answer = longest_lengths(config, decoding, row_context(resolved))
    is_too_long = not config.is_encoder_decoder and prompt + answer > row_context(resolved)
    if is_too_long or prompt > longest_prompt or answer > longest_answer:
        return 0
    if uses_slots(config, resolved):
        return slot_shapes(config, resolved, memory, footprint).layout_for(prompt + answer - 1, remaining=1).slots
    has_static_shapes = support.static_shapes and resolved.settings.static_shapes is not False
    if not has_static_shapes or not allows_padding(decoding, config) or resolved.runs_own_code:
        return 1
    return most_rows(static_limits(config, resolved, decoding, memory, footprint), prompt, answer)


def most_rows(limits: ShapeLimits, prompt: int, answer: int) -> int:
    """Return the rows of the largest batch of `generate()` that a row of these lengths would be put in."""
    fitting = [shape for shape in fixed_shapes(limits) if shape.holds(prompt, 1 if limits.is_resumable else answer)]
    return max((shape.rows for shape in fitting if shape[1:] == fitting[0][1:]), default=0)


def footprint_of(config: Any, resolved: ResolvedConfig, has_fp8_cache: bool) -> Footprint:
    return Footprint.of(config, resolved.ranks, getattr(torch, resolved.dtype).itemsize, has_fp8_cache)


def row_context(resolved: ResolvedConfig) -> int:
    """Return the context that is left beside an adapter's prefix."""
    return resolved.context - _prefix_length(resolved)


def longest_lengths(config: Any, decoding: DecodingOptions, context: int) -> tuple[int, int]:
    """Return the longest prompt and the longest answer that a row may have."""
    # A decoder-only model needs one position of the context for its answer.
    max_length = context if config.is_encoder_decoder else context - 1
    for name in ("max_input_tokens", "max_new_tokens"):
        if (requested := getattr(decoding, name)) and requested > max_length:
            raise Refused(f"{option_name(name)} is {requested:,}, but the context holds {context:,} tokens; lower it.")
    answer = context - 1 if _is_resumable(config, decoding) else max(1, min(_UNRESUMABLE_ANSWER, context // 2))
    return decoding.max_input_tokens or max_length, decoding.max_new_tokens or answer


def slot_shapes(config: Any, resolved: ResolvedConfig, memory: DeviceMemory, footprint: Footprint) -> SlotShapes:
    """Return the shapes with the largest cache that fits beside a step's working memory and what graphs keep."""
    settings = resolved.settings
    fused = fused_attention(config, resolved)
    longest_row = min(resolved.context, sum(longest_lengths(config, settings.decoding, resolved.context)))

    def shapes_with(cache_tokens: int) -> SlotShapes:
        limits = SlotLimits(
            longest_row=longest_row,
            max_rows=settings.max_num_seqs,
            prefill_tokens=min(resolved.context, settings.max_num_batched_tokens or _PREFILL_TOKENS),
            cache_tokens=cache_tokens,
            bucket_size=settings.gaudi.bucket_size,
        )
        return SlotShapes(limits)

    def bytes_of(shapes: SlotShapes) -> int:
        kept = (
            shapes.cache_tokens * footprint.cache + sum(shape.rows for shape in shapes.decode_shapes) * footprint.graph
        )
        if settings.gaudi.limit_hpu_graphs is False:
            kept += sum(map(footprint.prefill_graph, shapes.prefill_lengths))
        rows = shapes.layouts[0].slots
        decode = shapes.cache_tokens * footprint.cache_read + rows * (footprint.logits + footprint.sampler)
        return kept + max(decode, footprint.prefill(shapes.prefill_lengths[-1], fused))

    if size := settings.kv_cache_memory_bytes:
        _check_cache_size(size, longest_row * footprint.cache, memory)
        return shapes_with(size // footprint.cache)
    budget = _budget(settings, memory, needed=bytes_of(shapes_with(longest_row)))
    tokens = budget // footprint.cache
    while tokens > longest_row and bytes_of(shapes_with(tokens)) > budget:
        tokens = tokens * 127 // 128
    return shapes_with(max(tokens, longest_row))


def shape_limits(
    config: Any, resolved: ResolvedConfig, decoding: DecodingOptions, prompt_budget: int, cache_tokens: int
) -> ShapeLimits:
    """Return the limits on a batch of `generate()`, on a device that keeps nothing of one batch for the next."""
    settings = resolved.settings
    context = row_context(resolved)
    prompt, answer = longest_lengths(config, decoding, context)
    is_resumable = _is_resumable(config, decoding)
    limit = None if config.is_encoder_decoder else position_limit(config)
    return ShapeLimits(
        longest_prompt=min(context - 1, prompt + answer - 1) if is_resumable else prompt,
        longest_answer=answer,
        # A growing bucket may overshoot its answer.
        positions=limit and max(limit - _prefix_length(resolved) - (settings.gaudi.bucket_size or 0), context),
        is_resumable=is_resumable,
        max_rows=max(1, settings.max_num_seqs // beams_of(decoding)),
        prompt_budget=(settings.max_num_batched_tokens or prompt_budget) // beams_of(decoding),
        cache_tokens=cache_tokens,
        row_divisors=tuple(2**power for power in range(16)),
    )


def growing_limits(
    config: Any,
    resolved: ResolvedConfig,
    decoding: DecodingOptions,
    device: Device | type[Device],
    memory: DeviceMemory,
) -> ShapeLimits:
    """Return the limits on a batch whose cache grows with every token, and is held twice while it does."""
    token_bytes = 2 * footprint_of(config, resolved, has_fp8_cache=False).cache * beams_of(decoding)
    size = cache_bytes(resolved.settings, device, token_bytes, memory, None)
    return shape_limits(config, resolved, decoding, device.prompt_budget, size // token_bytes)


def static_limits(
    config: Any, resolved: ResolvedConfig, decoding: DecodingOptions, memory: DeviceMemory, footprint: Footprint
) -> ShapeLimits:
    """Return the limits on a batch of optimum-habana's `generate()`, where each shape's graphs keep their tensors."""
    settings = resolved.settings
    token_bytes = footprint.cache * beams_of(decoding)
    one_row = token_bytes * row_context(resolved)
    if size := settings.kv_cache_memory_bytes:
        _check_cache_size(size, one_row, memory)
        working = max(0, int(Hpu.memory_share * memory.total) - memory.in_use - size)
    else:
        budget = _budget(settings, memory, needed=int(one_row / _KEPT_SHARE))
        size = int(budget * _KEPT_SHARE)
        working = budget - size
    limits = shape_limits(config, resolved, decoding, Hpu.prompt_budget, cache_tokens=size // token_bytes)
    graphs = _GenerateMemory(config, resolved, decoding, footprint, kept_bytes=size, working_bytes=working)
    return replace(limits, row_divisors=(1, 4, 16), memory=graphs)


def beams_of(decoding: DecodingOptions) -> int:
    """Return how many rows of the model one row of a batch becomes."""
    return max(decoding.num_beams, decoding.contrastive_top_k or 1)


@dataclass(frozen=True)
class _GenerateMemory:
    """What optimum-habana's `generate()` holds. A prefill is counted over the prompt and the answer's room."""

    config: Any
    resolved: ResolvedConfig
    decoding: DecodingOptions
    footprint: Footprint
    kept_bytes: int
    working_bytes: int

    def most_rows(self, prompt: int, answer: int) -> int:
        footprint = self.footprint
        length = self._length(prompt, answer)
        prefill = footprint.prefill(length, fused_attention(self.config, self.resolved)) + self._logits(length)
        # A batch has a cache of its own beside its graph's, and pads or reorders it into another.
        row = prefill + length * (2 * footprint.cache + footprint.cache_read) + footprint.sampler
        return self.working_bytes // (row * beams_of(self.decoding))

    def holds(self, shapes: set[BatchShape]) -> bool:
        kept = sum(shape.rows * self._kept_by_row(shape) for shape in shapes)
        return kept * beams_of(self.decoding) <= self.kept_bytes

    def _kept_by_row(self, shape: BatchShape) -> int:
        footprint = self.footprint
        gaudi = self.resolved.settings.gaudi
        length = self._length(shape.prompt, shape.answer)
        buckets = shape.answer // gaudi.bucket_size + 2 if gaudi.bucket_size else 1
        whole_pass = footprint.prefill_graph(length) + self._logits(length)
        if not self.decoding.use_kv_cache:
            return buckets * whole_pass
        cache = length * footprint.cache
        kept = cache * (1 if gaudi.bucket_internal else buckets) + buckets * (footprint.graph + footprint.logits)
        return kept + (whole_pass + cache if gaudi.limit_hpu_graphs is False else 0)

    def _length(self, prompt: int, answer: int) -> int:
        return _prefix_length(self.resolved) + prompt + answer + (self.resolved.settings.gaudi.bucket_size or 0)

    def _logits(self, length: int) -> int:
        return self.footprint.logits * (1 if trims_logits(self.config, self.resolved) else length)


def _budget(settings: WorkerSettings, memory: DeviceMemory, needed: int) -> int:
    """Return the bytes for all but the weights. The default share gives way to what one longest row needs."""
    budget = int((settings.gpu_memory_utilization or Hpu.memory_share) * memory.total) - memory.in_use
    if not settings.gpu_memory_utilization:
        budget = max(budget, min(needed, memory.free))
    if budget < needed:
        remedy = "raise " + option_name("gpu_memory_utilization") if needed <= memory.free else "use more cards"
        raise Refused(
            f"The longest row needs {needed:,} bytes for its KV cache and its steps, and {max(0, budget):,} are "
            f"left; {remedy}, or lower {option_name('max_model_len')}."
        )
    return budget


def _check_cache_size(size: int, one_row: int, memory: DeviceMemory) -> None:
    given = f"{option_name('kv_cache_memory_bytes')} is {size:,}"
    if size > memory.free:
        raise Refused(f"{given}, but only {memory.free:,} bytes are free; lower it.")
    if size < one_row:
        raise Refused(
            f"{given}, and the longest row needs {one_row:,}; raise it, or lower {option_name('max_model_len')}."
        )


def _is_resumable(config: Any, decoding: DecodingOptions) -> bool:
    return not (decoding.is_search or config.is_encoder_decoder)


def _prefix_length(resolved: ResolvedConfig) -> int:
    return resolved.adaptation.length if resolved.adaptation.style == "prefix" else 0
