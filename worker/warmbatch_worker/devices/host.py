"""The machine's cores and memory, within the limits of the container if there is one."""

import math
import os
from pathlib import Path

import torch

from warmbatch_worker.config.settings import WorkerSettings

_CGROUP = Path("/sys/fs/cgroup")


def visible_cores() -> int:
    """Return the number of cores that this process may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed_cores() -> int:
    """Return how many of the visible cores the container's quota lets this process keep busy."""
    quota = _numbers("cpu.max") or [*_numbers("cpu/cpu.cfs_quota_us"), *_numbers("cpu/cpu.cfs_period_us")]
    if len(quota) != 2 or quota[0] < 0:  # The first version of cgroups writes -1 for no limit.
        return visible_cores()
    return min(visible_cores(), math.ceil(quota[0] / quota[1]))


def fit_threads(settings: WorkerSettings) -> None:
    """Give torch this rank's share of the allowed cores, unless the operator has named a number of threads."""
    share = min(torch.get_num_threads(), allowed_cores()) // settings.processes
    torch.set_num_threads(settings.threads or max(1, share))


def memory_limits() -> list[int]:
    """Return the container's limits on memory in bytes, of which there may be none."""
    return [*_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")]


def _numbers(name: str) -> list[int]:
    """Return the numbers in a cgroup's file, or none where there is no such limit or no Linux."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
