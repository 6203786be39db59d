"""Records CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphs:
    """The graphs of one back end. They share their memory, so none may leave a result in it."""

    def __init__(self) -> None:
        self.count = 0
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], object]) -> Callable[[], None]:
        """Run a function, record it, and return what replays it."""
        run()  # Libraries choose kernels and take workspace on a first run.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            run()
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
