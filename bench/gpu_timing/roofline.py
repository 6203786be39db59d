"""A lower bound on a workload's time on one card. docs/benchmarks.md gives the reasoning.

It holds for an engine that draws at most one token a step for each of at most `max_num_seqs` answers.
"""

from itertools import takewhile
from operator import eq
from typing import NamedTuple

from counting.models import ModelSizes
from gpu_timing.records import Rates, Work

_ON_CHIP_BYTES = 2**28  # More than a card's caches and registers can keep from one step to the next.


class Row(NamedTuple):
    tokens: list[int]  # Those that are known without drawing.
    samples: int
    drawn: int  # The tokens that each sample must draw, a step for each.


def count_work(workload: str, rows: list[Row], sizes: ModelSizes, max_num_seqs: int, prompt_tokens: int) -> Work:
    distinct = all_positions = drawing_positions = decoded = prompts_drawn_from = cache_reads = 0
    previous: list[int] = []
    for row in sorted(rows):
        length = len(row.tokens)
        shared = sum(1 for _ in takewhile(bool, map(eq, previous, row.tokens)))
        previous = row.tokens
        distinct += length - shared
        all_positions += _sum_between(shared, length)
        if not row.drawn:
            continue
        if shared < length:
            prompts_drawn_from += 1
            drawing_positions += length
        steps = row.drawn - 1  # An answer's last token does not go through the model.
        decoded += row.samples * steps
        all_positions += row.samples * _sum_between(length, length + steps)
        drawing_positions += row.samples * _sum_between(length, length + steps)
        # A shared token is charged only to the first row that has it. An answer's token is read by its later steps.
        cache_reads += (length - shared) * steps + row.samples * _sum_between(0, max(0, steps - 1))

    # Of the last layer, a token from which nothing is drawn needs only its keys and values.
    drawing = prompts_drawn_from + decoded
    skipped_values = sizes.layer_values // sizes.layers - sizes.width * sizes.token_values // sizes.layers
    draws = sum(row.samples * row.drawn for row in rows)
    return Work(
        workload=workload,
        rows=len(rows),
        prompt_tokens=prompt_tokens,
        distinct_tokens=distinct,
        layer_flops=2 * ((distinct + decoded) * (sizes.layer_values - skipped_values) + drawing * skipped_values),
        attention_flops=4 * sizes.width * ((sizes.layers - 1) * all_positions + drawing_positions),
        head_flops=2 * drawing * sizes.head_values,
        steps=max(-(-draws // max_num_seqs), *(row.drawn for row in rows)),
        cache_reads=cache_reads,
    )


def _sum_between(low: int, high: int) -> int:
    """Return (low + 1) + ... + high."""
    return (high * (high + 1) - low * (low + 1)) // 2


class Roofline(NamedTuple):
    arithmetic_seconds: float
    memory_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic_seconds, self.memory_seconds)


def roofline(work: Work, sizes: ModelSizes, rates: Rates, *, fp8_weights: bool, fp8_cache: bool) -> Roofline:
    """With FP8 weights, the cache is taken to be in FP8 too. The output head stays in 16 bits."""
    fp8_cache = fp8_cache or fp8_weights
    arithmetic = (
        work.layer_flops / (rates.fp8_flops if fp8_weights else rates.flops)
        + work.attention_flops / (rates.fp8_flops if fp8_cache else rates.flops)
        + work.head_flops / rates.flops
    )
    step_bytes = sizes.layer_values * (1 if fp8_weights else 2) + 2 * sizes.head_values - _ON_CHIP_BYTES
    if step_bytes <= 0:  # So small a model could run from the chip's caches.
        return Roofline(arithmetic, 0.0)
    cache_bytes = work.cache_reads * sizes.token_values * (1 if fp8_cache else 2)
    return Roofline(arithmetic, (work.steps * step_bytes + cache_bytes) / rates.bandwidth)
