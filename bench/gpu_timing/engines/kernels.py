"""Finds the kernels that take the most time, with torch's profiler."""

import warnings
from collections import Counter
from collections.abc import Callable

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpu_timing.records import Kernel, Plan

_LISTED = 20


def report_kernels(plan: Plan, action: Callable[[], object]) -> None:
    """On a CPU these are torch's operators instead, each with those that it calls."""
    is_cuda = plan.device == "cuda"
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # It would be listed as the worker's.
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as profiler:
        action()
    calls: Counter[str] = Counter()
    nanoseconds: Counter[str] = Counter()
    # `key_averages` would first build a tree of Python objects, which takes minutes for a million launches.
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == (DeviceType.CUDA if is_cuda else DeviceType.CPU):
            calls[event.name()] += 1
            nanoseconds[event.name()] += event.duration_ns()
    if not calls:
        raise RuntimeError("The profiler saw no kernel.")
    names = [name for name, _ in nanoseconds.most_common()]
    for name in names[:_LISTED]:
        plan.report(Kernel(name=name, calls=calls[name], seconds=nanoseconds[name] / 1e9))
    if others := names[_LISTED:]:
        seconds = sum(nanoseconds[name] for name in others) / 1e9
        plan.report(Kernel(name=f"{len(others)} others", calls=sum(calls[name] for name in others), seconds=seconds))
