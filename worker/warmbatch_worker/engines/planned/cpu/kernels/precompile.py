"""Compiles the kernels of a Llama-like model into the cache, without running them.

Run as a program while an image is built, it does so for every common type of processor. Kernels are machine code, so
they never come from the store.
"""

import gc
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numba
import xxhash

from warmbatch_worker.engines.planned.cpu.kernels.jit import CACHE_FOLDER, PREBUILT_FOLDER
from warmbatch_worker.engines.planned.cpu.kernels.processor import TARGET, X86_TYPES
from warmbatch_worker.engines.planned.cpu.kernels.signatures import Precision, signatures

_PARTS = 2  # Attention takes as long to compile as all the other kernels.


def compile_part(is_bfloat16: bool, is_int8: bool, part: int) -> None:
    gc.disable()  # The process is short-lived, and collecting would take a fifth of its time.
    precision = Precision(is_bfloat16, is_int8)
    kernels = signatures(precision)
    for kernel, signature in kernels[1:] if part else kernels[:1]:
        kernel.compile(signature)
    _marker(precision, part).touch()


def _marker(precision: Precision, part: int) -> Path:
    """Return the file which says that a part is in the cache."""
    facts = f"{numba.__version__} {sys.version_info[:2]} {TARGET} {precision} {part}"
    return CACHE_FOLDER / f"compiled-{xxhash.xxh3_64_hexdigest(facts.encode())}"


def _command(precision: Precision, part: int) -> list[str]:
    module = "warmbatch_worker.engines.planned.cpu.kernels.precompile"
    return [sys.executable, "-P", "-c", f"from {module} import compile_part; compile_part{(*precision, part)}"]


class Compilers:
    """Processes that compile what the cache lacks, while this one imports torch and reads the model."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, precision: Precision) -> None:
        with suppress(OSError):  # Without a cache or a process, each kernel is compiled at its first call.
            CACHE_FOLDER.mkdir(parents=True, exist_ok=True)
            for part in range(_PARTS if os.access(CACHE_FOLDER, os.W_OK) else 0):
                if not _marker(precision, part).exists():
                    quiet = subprocess.DEVNULL
                    process = subprocess.Popen(_command(precision, part), stdin=quiet, stdout=quiet, stderr=quiet)
                    self._processes.append(process)

    def wait(self) -> None:
        for process in self._processes:
            process.wait()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        self.wait()


def compile_for_image() -> None:
    """Compile for each type of x86 processor. On other machines, compile for the one that builds the image."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    targets = [{"NUMBA_CPU_NAME": base, "NUMBA_CPU_FEATURES": features} for base, features in X86_TYPES]

    def compile_for_every_target(part: int) -> None:  # Two processes must not write one kernel's index at once.
        for target in targets if is_x86 else [{}]:
            variables = os.environ | target | {"NUMBA_CACHE_DIR": str(PREBUILT_FOLDER)}
            for precision in (Precision(False, False), Precision(True, False), Precision(True, True)):
                subprocess.run(_command(precision, part), env=variables, check=True)

    with ThreadPoolExecutor(_PARTS) as threads:
        list(threads.map(compile_for_every_target, range(_PARTS)))


if __name__ == "__main__":
    compile_for_image()
