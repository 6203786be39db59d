"""Records CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class CudaGraphs:
    """The graphs of one back end. They share their memory, so none may leave a result in it."""

    def __init__(self) -> None:
        self.count = 0
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # cuBLAS has a workspace for each stream, which goes when a graph does.

    def record(self, run: Callable[[], object]) -> Callable[[], None]:
        """Run a function, record it, and return what replays it. Raise `RuntimeError` if it cannot be recorded."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):  # A failed recording would otherwise leave this thread on it.
                run()  # Libraries choose kernels and take workspace on a first run.
                with _waiting_refused():  # Torch does not clean up after a recording that fails of it.
                    run()
                with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    run()
        finally:
            torch.cuda.synchronize()
        self.count += 1
        return graph.replay

    def by_shape(self, module: torch.nn.Module) -> Callable[..., None]:
        """Return a static pass that records a graph for each shape, when it first meets it."""
        recorded: dict[tuple[int, ...], tuple[Tensor, Callable[[], None]]] = {}

        def run(packed: Tensor, *shape: int) -> None:
            if shape not in recorded:
                own = packed.clone()
                recorded[shape] = own, self.record(lambda: module(own, *shape))
            inputs, replay = recorded[shape]
            inputs.copy_(packed)
            replay()

        return run


@contextmanager
def _waiting_refused() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # Torch warns that it may miss some operations.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _no_collection() -> Iterator[None]:
    """Keep the garbage collector from destroying an earlier graph, which would spoil the one that is recorded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
