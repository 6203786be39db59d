"""Keeps OpenMP's threads from spinning while other processes need the cores.

Between kernels, GNU OpenMP's threads spin for milliseconds. That is quickest on a quiet machine. On a busy one, a
thread spins on the very core that its partner is waiting for, and a job takes many times as long.

The library reads `GOMP_SPINCOUNT` only when torch is imported, which may have been before us. But whenever it has more
threads than there are cores, it spins for no more than microseconds. So while the machine is busy, we hold a second
team of threads, which only sleep.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

_SAMPLE_SECONDS = 0.2
_SPARE_CORES = 0.25  # Others may use this much of the cores that our threads need.
_QUIET_SAMPLES = 5  # Spinning again too early costs far more than sleeping for too long.


@cache
def yield_to_other_processes() -> None:
    """Watch the machine's load from now on, unless the user has chosen how OpenMP waits."""
    is_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if sys.platform == "linux" and not is_chosen and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=_watch, args=[Load(torch.get_num_threads())], name="spinning", daemon=True).start()


class Load:
    """Measures what other processes use of the cores that this one may run on."""

    def __init__(self, threads: int) -> None:
        self.cores = os.sched_getaffinity(0)
        self.threads = threads
        self._last = time.monotonic(), self._others_seconds()

    def wait_and_check_busy(self) -> bool:
        """Measure for a moment, and return whether other processes took cores that our threads need."""
        time.sleep(_SAMPLE_SECONDS)
        began, seconds_before = self._last
        self._last = now, seconds_now = time.monotonic(), self._others_seconds()
        others = (seconds_now - seconds_before) / (now - began)
        return others > len(self.cores) - self.threads + _SPARE_CORES

    def _others_seconds(self) -> float:
        by_core = enumerate(psutil.cpu_times(percpu=True))
        busy = sum(times.user + times.nice + times.system for core, times in by_core if core in self.cores)
        return busy - time.process_time()


def _watch(load: Load) -> None:
    while True:
        if load.wait_and_check_busy():
            with sleeping_team(len(load.cores) - load.threads + 2):
                while any(load.wait_and_check_busy() for _ in range(_QUIET_SAMPLES)):
                    pass


@contextmanager
def sleeping_team(size: int) -> Iterator[None]:
    """Hold that many OpenMP threads for the block. The library keeps a team until the thread that began it ends."""
    process = ctypes.CDLL(None)
    has_begun = threading.Event()
    may_end = threading.Event()

    def lead() -> None:
        process.GOMP_parallel(process.getpid, None, size, 0)  # Each thread calls a function that does nothing.
        has_begun.set()
        may_end.wait()

    leader = threading.Thread(target=lead, name="sleeping team", daemon=True)
    leader.start()
    has_begun.wait()
    try:
        yield
    finally:
        may_end.set()
        leader.join()
