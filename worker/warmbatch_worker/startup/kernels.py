"""Has the CPU's kernels compiled beside the rest of a machine's first start. It must not import torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from warmbatch_worker.config.settings import ENCODER_TASKS, WorkerSettings
from warmbatch_worker.devices.choose import may_be_gaudi

_CARDS = ("/dev/nvidiactl", "/dev/dxg")  # NVIDIA's, on Linux and under Windows.


@contextmanager
def compiling_kernels(settings: WorkerSettings) -> Iterator[Callable[[], None]]:
    """Yield a function that waits for the kernels. Call it once it is certain that they are needed."""
    if not _is_likely_to_need_them(settings):
        yield lambda: None
        return
    from warmbatch_worker.engines.planned.cpu.kernels.precompile import Compilers
    from warmbatch_worker.engines.planned.cpu.kernels.processor import is_bfloat16
    from warmbatch_worker.engines.planned.cpu.kernels.signatures import Precision

    compilers = Compilers()
    try:
        compilers.start(Precision(is_bfloat16(settings.dtype, bool(settings.int8)), bool(settings.int8)))
        yield compilers.wait
    finally:
        compilers.kill()


def _is_likely_to_need_them(settings: WorkerSettings) -> bool:
    has_card = may_be_gaudi(settings) or any(Path(path).exists() for path in _CARDS)
    is_on_cpu = settings.device == "cpu" or (settings.device == "auto" and not has_card)
    may_be_planned = settings.engine in ("auto", "planned") and settings.task not in ENCODER_TASKS
    has_spare_core = settings.processes == 1 and (psutil.cpu_count() or 1) > 1
    return is_on_cpu and may_be_planned and has_spare_core and not settings.fp8 and not settings.static_shapes
