"""Compiles the kernels of a Llama-like model into the cache, without running them.

Run as a program while an image is built, it does so for every common type of processor. Kernels are machine code, so
they never come from the store.
"""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import xxhash
from numba import boolean, float64, int64

from warmbatch_worker.engines.planned.cpu.kernels import attention, elementwise, int8, matmul, sampling
from warmbatch_worker.engines.planned.cpu.kernels.integer_simd import PRODUCT
from warmbatch_worker.engines.planned.cpu.kernels.jit import CACHE_FOLDER, PREBUILT_FOLDER
from warmbatch_worker.engines.planned.cpu.kernels.processor import HAS_BFLOAT16_PRODUCTS, TARGET, X86_TYPES

_PARTS = 2  # Attention takes as long to compile as all the other kernels.


class Precision(NamedTuple):
    is_bfloat16: bool
    is_int8: bool


def signatures(precision: Precision) -> list[tuple[Any, tuple[Any, ...]]]:
    """Return each kernel with the types of its arguments. Attention is the first."""

    def array(dtype: Any, dimensions: int) -> Any:
        return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")

    storage = np.uint16 if precision.is_bfloat16 else np.float32
    operand = storage if HAS_BFLOAT16_PRODUCTS else np.float32
    vector, matrix, cube = (array(np.float32, dimensions) for dimensions in (1, 2, 3))
    numbers, table = array(np.int64, 1), array(np.int64, 2)
    inputs, cache = array(operand, 2), array(storage, 3)
    scoring = numba.typeof(attention.Scoring(scale=1.0, softcap=0.0, window=0, is_chunked=False))
    scratch = array(operand, 3), cube, array(operand, 3), matrix, cube, array(np.int64, 3)
    tokens = numbers, numbers, numbers, table
    panels = array(np.uint16 if operand == np.uint16 else np.uint32, 3)
    kernels = [
        (attention.attend, (matrix, cache, cache, *tokens, scoring, vector, int64, *scratch, inputs)),
        (attention.write_cache, (matrix, int64, numbers, table, cache, cache, int64)),
        (elementwise.rms_norm, (matrix, vector, int64, float64, inputs)),
        (elementwise.rms_norm, (matrix, vector, int64, float64, matrix)),
        (elementwise.rotate, (matrix, int64, matrix, float64, numbers, matrix, matrix)),
        (elementwise.gate, (matrix, float64, float64, inputs)),
        (matmul.multiply, (inputs, panels, matrix, boolean, int64, int64)),
        (sampling.sample_tokens, (matrix, array(np.float64, 2), table, numbers)),
    ]
    if precision.is_int8:
        rounded, words = array(PRODUCT.input_type, 2), array(np.int32, 2)
        kernels += [
            (int8.round_rows, (inputs, int64, int64, matrix, rounded, vector)),
            (int8.round_rows, (matrix, int64, int64, matrix, rounded, vector)),
            (int8.multiply_int8, (words, vector, array(np.int8, 3), matrix, cube, matrix, boolean, int64)),
        ]
    return kernels


def compile_part(is_bfloat16: bool, is_int8: bool, part: int) -> None:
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
