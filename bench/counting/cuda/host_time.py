"""Measures the host's part of a decode step: scheduling, planning, packing, sampling arguments and new tokens.

The model has Llama-3.1-8B's grouping of heads, and is otherwise so small that the operations outside the graph cost the
CPU about what their launches would. The graph and the kernels do nothing.
"""

import statistics
import time
from dataclasses import replace
from typing import Any

from counting.cuda.workers import start_engine
from counting.models import MODELS
from counting.records import StepCase
from counting.rows import rows_of, skip_prefill
from support.cuda import launches_through

_SIZES = replace(MODELS["llama-8b"], layers=1, width=64, mlp_width=64, heads=4, kv_heads=1, vocabulary=512)
_STEPS = 200


def step_seconds(cases: list[StepCase]) -> list[float]:
    """Return the median time of the engine's step for each case."""
    medians = []
    with launches_through(_draw_ones):
        engine = start_engine(_SIZES, "bfloat16", lambda _: None, has_values=True, kv_cache_memory_bytes=2**26)
        for case in cases:
            engine.add(rows_of(case))
            skip_prefill(engine)
            medians.append(statistics.median(_timed(engine.step) for _ in range(_STEPS)))
            engine.reset()
    return medians


def _draw_ones(kernel: Any, _launch: Any, arguments: Any, _keywords: Any) -> None:
    if kernel.fn.__name__ == "_draw":
        arguments[kernel.arg_names.index("out")].fill_(1.0)


def _timed(action: Any) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
