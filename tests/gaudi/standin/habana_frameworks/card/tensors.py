"""Plain tensors on "hpu", made without a compiled extension, and their counterparts on the CPU and on "meta"."""

import functools
import math
from typing import NamedTuple

import torch

DEVICE = torch.device("hpu", 0)
CPU = torch.device("cpu")
META = torch.device("meta")

# These two kernels of the CPU touch no values, so they serve any device.
_as_strided = functools.partial(torch.ops.aten.as_strided.default._op_dk, torch._C.DispatchKey.CPU)
_set = functools.partial(torch.ops.aten.set_.source_Storage_storage_offset._op_dk, torch._C.DispatchKey.CPU)


class Layout(NamedTuple):
    """How a tensor lies in its buffer."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @property
    def distinct_bytes(self):
        """Count an element once, however often it is broadcast."""
        sizes = (size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True))
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def buffer_bytes(self):
        if 0 in self.shape:
            return 0
        last = self.offset + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize

    def view(self, values):
        """Return this part of a buffer's values as a CPU tensor. Values that are not kept read as zeros."""
        dtype, shape, stride, offset = self
        if values is None:
            return torch.zeros((), dtype=dtype, device=CPU).expand(shape)
        if values.dtype is dtype:
            return values.as_strided(shape, stride, offset)
        return torch.empty(0, dtype=dtype, device=CPU).set_(values.untyped_storage(), offset, shape, stride)

    def on_meta(self):
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=META)


def layout_of(tensor):
    return Layout(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())


def buffer_of(tensor):
    buffer = tensor.untyped_storage().buffer
    if buffer.is_cleared:
        raise RuntimeError("Neither storage attached to input tensor, not its view.")
    return buffer


def is_on_card(tensor):
    return tensor.device == DEVICE


def is_view(tensor):
    return tensor._is_view() or tensor.nbytes != tensor.untyped_storage().nbytes()


def new_tensor(buffer, layout):
    return attach(_as_strided(_seed(layout.dtype, torch.is_inference_mode_enabled()), (0,), (1,), 0), buffer, layout)


def attach(tensor, buffer, layout):
    """Give the tensor a new storage, at an address that is unique and that the host cannot read."""
    storage = torch._C._construct_storage_from_data_pointer(2**62 + buffer.serial * 2**36 % 2**62, DEVICE, buffer.size)
    storage.buffer = buffer
    _set(tensor, storage, layout.offset, layout.shape, layout.stride)
    return tensor


class _Wrapper(torch.Tensor):
    """Python can make a tensor of any device only as a wrapper subclass. A view of that is a plain tensor."""

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


@functools.cache
def _seed(dtype, is_for_inference):
    with torch.inference_mode(is_for_inference):
        wrapper = torch.Tensor._make_wrapper_subclass(_Wrapper, (0,), dtype=dtype, device=DEVICE)
        return _as_strided(wrapper, (0,), (1,), 0)
