"""How numbers are held on the CPU.

Hidden states are always float32. The data type decides how weights and the cache are stored, and whether the inputs
of matrix products are rounded to bfloat16, which pays only on a processor that can multiply them.
"""

import math
import mmap
from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.kernels.processor import HAS_AMX, HAS_BFLOAT16_PRODUCTS
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES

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
    rounds_to_int8: bool = False  # Whether linear layers round their weights and inputs.
    has_amx: bool = HAS_AMX
    _buffers: dict[str, Buffer] = field(default_factory=dict, compare=False, repr=False)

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

    def buffer(self, name: str, dtype: Any = np.float32) -> Buffer:
        """Return working memory that all of a model's layers share."""
        if name not in self._buffers:
            self._buffers[name] = Buffer(dtype)
        return self._buffers[name]

    @property
    def depths_per_step(self) -> int:
        return 2 if self.inputs == np.uint16 else 1
