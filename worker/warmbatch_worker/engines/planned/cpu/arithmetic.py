"""How numbers are held on the CPU, and the linear layer over them.

Hidden states are always float32. The data type decides how weights and the cache are stored, and whether the inputs
of matrix products are rounded to bfloat16, which pays only on a processor that can multiply them.
"""

import math
import mmap
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.cpu.matmul import Array, multiply
from warmbatch_worker.engines.planned.cpu.simd import HAS_BFLOAT16_PRODUCTS, LANES

_ALIGNMENT = 64


def whole_vectors(count: int) -> int:
    """Round the count up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros aligned to cache lines. NumPy commits memory only when it is touched, and asks for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def lazy_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros in small pages, for memory that is first touched during a job.

    A virtual machine is slow to back a huge page.
    """
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def as_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def as_array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def padded(tensor: Tensor, dtype: Any = np.float32) -> Array:
    """Return a copy whose rows are padded to whole vectors."""
    array = zeros((*tensor.shape[:-1], whole_vectors(tensor.shape[-1])), dtype)
    as_tensor(array)[..., : tensor.shape[-1]] = tensor.detach()
    return array


class Buffer:
    """Memory that is reused from step to step, since fresh memory costs a page fault for each page."""

    def __init__(self, dtype: Any = np.float32) -> None:
        self._memory = zeros((0,), dtype)

    def take(self, *shape: int) -> Array:
        """Return an array of that shape. It starts as zeros, and later holds what its last user left."""
        size = math.prod(shape)
        if size > len(self._memory):
            self._memory = zeros((2 * size,), self._memory.dtype)
        return self._memory[:size].reshape(shape)

    def drop(self) -> None:
        self._memory = zeros((0,), self._memory.dtype)


@dataclass(frozen=True)
class Arithmetic:
    """The NumPy types of the stored weights and cache and of a product's inputs, and the number of threads."""

    storage: Any
    inputs: Any
    threads: int

    @classmethod
    def of(cls, dtype: torch.dtype, threads: int) -> "Arithmetic":
        storage = np.uint16 if dtype == torch.bfloat16 else np.float32
        return cls(storage, storage if HAS_BFLOAT16_PRODUCTS else np.float32, threads)

    @classmethod
    def on_torchs_threads(cls, dtype: torch.dtype) -> "Arithmetic":
        torchs_threads = torch.get_num_threads()
        threads = min(torchs_threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        torch.set_num_threads(torchs_threads)  # As Numba starts, it gives all cores to the OpenMP that the two share.
        return cls.of(dtype, threads)

    @property
    def depths_per_step(self) -> int:
        return 2 if self.inputs == np.uint16 else 1


class Linear:
    """A weight matrix, `[outputs, inputs]`, packed into panels."""

    def __init__(self, weight: Tensor, bias: Tensor | None, arithmetic: Arithmetic) -> None:
        self.width = whole_vectors(weight.shape[0])
        self.input_width = whole_vectors(weight.shape[1])
        self._bias = None if bias is None else padded(bias)
        self._threads = arithmetic.threads
        # Most checkpoints are bfloat16. Held as such they give the same float32 results from half the memory traffic.
        narrow = weight.detach().bfloat16()
        lossless = weight.dtype == torch.bfloat16 or torch.equal(narrow.float(), weight)
        weight = narrow if lossless else weight.detach()
        if weight.shape != (self.width, self.input_width):
            weight = torch.nn.functional.pad(
                weight, (0, self.input_width - weight.shape[1], 0, self.width - len(weight))
            )
        self._panels = zeros((self.width // LANES, self.input_width, LANES), np.uint16 if lossless else np.float32)
        is_widened = lossless and arithmetic.inputs == np.float32
        if is_widened:
            panels = weight.reshape(len(self._panels), 2, LANES // 2, -1).permute(0, 3, 2, 1)
        else:
            panels = weight.reshape(len(self._panels), LANES, -1, arithmetic.depths_per_step).transpose(1, 2)
        as_tensor(self._panels).view(panels.shape).copy_(panels)
        self._panels = self._panels.view(np.uint32) if is_widened else self._panels

    def write(self, inputs: Array, out: Array) -> Array:
        if self._bias is not None:
            out[:] = self._bias
        self._multiply(inputs, out, self._bias is not None)
        return out

    def add(self, inputs: Array, out: Array) -> None:
        if self._bias is not None:
            out += self._bias
        self._multiply(inputs, out, True)

    def _multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        multiply(inputs, self._panels, out, accumulate, self._threads)


def compile_for_any_weights(arithmetic: Arithmetic) -> None:
    """Compile both matrix kernels. Weights that bfloat16 holds exactly have one of their own."""
    for value in (1.0, 1 / 3):
        weight = torch.full((LANES, LANES), value, dtype=as_tensor(zeros((0,), arithmetic.storage)).dtype)
        Linear(weight, None, arithmetic).write(zeros((1, LANES), arithmetic.inputs), zeros((1, LANES), np.float32))
