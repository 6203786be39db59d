"""Stands in for an NVIDIA card where there is none. Triton's interpreter runs the kernels, and the CPU the rest."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from warmbatch_worker.devices import choose, cuda
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.cuda_graphs import CudaGraphs
from warmbatch_worker.engines.planned.triton_backend.card import Card
from warmbatch_worker.profile import DeviceMemory

A100 = Card(capability=(8, 0), processors=108, shared_memory=163 * 1024)
A10 = Card(capability=(8, 6), processors=72, shared_memory=99 * 1024)
L40 = Card(capability=(8, 9), processors=142, shared_memory=99 * 1024)
H100 = Card(capability=(9, 0), processors=132, shared_memory=227 * 1024)

HAS_CARD = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CARD else "cpu"
# The interpreter runs one program after the other, so it gets a card with a single processor.
CARD = cuda.current_card() if HAS_CARD else Card(capability=(9, 0), processors=1, shared_memory=H100.shared_memory)
# In bfloat16 the interpreter's products are garbage.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if HAS_CARD else [])]

WAITING_OPERATIONS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal")


@contextmanager
def launches_through(handle):
    """Have each launch call `handle(kernel, launch, arguments, keywords)`, where `launch()` would do it."""
    from triton.runtime.jit import KernelInterface

    with_grid = KernelInterface.__getitem__

    def intercepted(kernel, grid):
        def call(*arguments, **keywords):
            handle(kernel, lambda: with_grid(kernel, grid)(*arguments, **keywords), arguments, keywords)

        return call

    with mock.patch.object(KernelInterface, "__getitem__", intercepted):
        yield


class StandinGraphs(CudaGraphs):
    """A replay repeats the recorded operations on the recorded tensors, and runs none of the function's Python."""

    def __init__(self):
        self.count = 0

    def record(self, run):
        run()
        with _Recording() as recording, launches_through(recording.add_launch):
            run()
        self.count += 1
        return recording.replay


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        if operation.overloadpacket.__name__ in WAITING_OPERATIONS:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        recorded = operation(*arguments, **keywords or {})

        def repeat():
            results = operation(*arguments, **keywords or {})
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._steps.append(repeat)
        return recorded

    def add_launch(self, _kernel, launch, *_):
        with _disable_current_modes():
            launch()
        self._steps.append(launch)

    def replay(self):
        for step in self._steps:
            step()


def new_graphs():
    return CudaGraphs() if HAS_CARD else StandinGraphs()


class StandinCuda(cuda.Cuda):
    card = CARD
    collectives = "gloo"

    def __init__(self, settings, rank):
        Device.__init__(self, settings, rank)
        self.kind = self.description = "stand-in"
        self._all_graphs = []

    def memory(self):
        return DeviceMemory(in_use=0, peak=0, free=2**26, total=2**26)

    def place(self, model):
        pass

    def settle_constants(self, model, resolved):
        pass


@contextmanager
def on_a_card(device=StandinCuda, graphs=StandinGraphs):
    """Have workers start on the stand-in."""
    with mock.patch.object(choose, "_detect", device), mock.patch.object(cuda, "CudaGraphs", graphs):
        yield
