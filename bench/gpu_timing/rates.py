"""The stage that names the card, and measures its best bandwidth and matrix rate."""

import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise

import torch
from torch import Tensor

from gpu_timing.records import Card, Plan, Rates

# Rows, inputs and outputs: a square product, and those of the model's MLP in a long step.
_SHAPES = {"cuda": [(8192, 8192, 8192), (4096, 4096, 28_672), (8192, 14_336, 4096)], "cpu": [(256, 256, 256)]}
_BYTES = {"cuda": 2**31, "cpu": 2**26}
_ROUNDS = 10


def run(plan: Plan) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    versions = {library: _version(library) for library in ("torch", "triton", "transformers")}
    plan.report(Card(name=name, device=device, versions={"Python": platform.python_version(), **versions}))
    has_fp8 = plan.has_fp8_weights or plan.has_fp8_cache
    flops = _matrix_rate(device, _plain_product)
    fp8_flops = None
    if has_fp8:  # A card without FP8 arithmetic, which is any before Ada, multiplies such values in 16 bits.
        is_native = device == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
        fp8_flops = max(flops, _matrix_rate(device, _fp8_product)) if is_native else flops
    plan.report(Rates(bandwidth=_bandwidth(device), flops=flops, fp8_flops=fp8_flops))


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "absent"


def _bandwidth(device: str) -> float:
    """Return the better rate of a copy and of a sum, which only reads."""
    source = torch.rand(_BYTES[device] // 4, device=device)
    target = torch.empty_like(source)
    copying = 2 * source.nbytes / _least_seconds(device, lambda: target.copy_(source))
    return max(copying, source.nbytes / _least_seconds(device, source.sum))


def _matrix_rate(device: str, product_of: Callable[[Tensor, Tensor], Callable[[], object]]) -> float:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    rates = []
    for rows, inputs, outputs in _SHAPES[device]:
        values = torch.randn(rows, inputs, device=device, dtype=dtype)
        weight = torch.randn(outputs, inputs, device=device, dtype=dtype)
        rates.append(2 * rows * inputs * outputs / _least_seconds(device, product_of(values, weight)))
    return max(rates)


def _plain_product(values: Tensor, weight: Tensor) -> Callable[[], object]:
    return partial(torch.nn.functional.linear, values, weight)


def _fp8_product(values: Tensor, weight: Tensor) -> Callable[[], object]:
    one = torch.ones((), device=values.device)
    operands = values.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).t()
    return partial(torch._scaled_mm, *operands, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _least_seconds(device: str, operation: Callable[[], object]) -> float:
    """Return the time of the fastest of a few runs. They are few, so that the card has no time to slow its clock."""
    operation()
    if device == "cpu":
        return min(_host_seconds(operation) for _ in range(_ROUNDS))
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        operation()
        mark.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks)) / 1000


def _host_seconds(operation: Callable[[], object]) -> float:
    began = time.perf_counter()
    operation()
    return time.perf_counter() - began
