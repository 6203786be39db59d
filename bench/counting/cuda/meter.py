"""Counts what a step launches and moves, on tensors that have no values.

A torch operation moves its inputs and its outputs once. So does a kernel, except where `kernel_costs` knows better.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from counting.cuda.kernel_costs import KernelCost, kernel_cost
from support.cuda import launches_through

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")
_LOOKUPS = ("embedding", "index", "index_select")  # They read only what they return.
_PRODUCTS = {"mm": 0, "addmm": 1, "addmm_": 1, "_scaled_mm": 0}  # The place of the first matrix among the arguments.


@dataclass
class Counts:
    graph_launches: int = 0
    kernels_in_graphs: int = 0
    other_kernels: int = 0
    uploads: int = 0
    syncs: int = 0
    bytes_to_host: int = 0
    flops: int = 0
    fp8_flops: int = 0
    loaded_again: int = 0  # By attention's tiles, beyond the bytes that are moved.
    bytes_by_operation: Counter[str] = field(default_factory=Counter)

    @property
    def moved(self) -> int:
        return self.bytes_by_operation.total()


class Meter(TorchDispatchMode):
    """The meta device is the card. Whatever is read back from it is all ones."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self._is_in_graph = False
        self._step_inputs = np.zeros(0, np.int32)  # The last that were uploaded.

    @contextmanager
    def running(self) -> Iterator[None]:
        with self, launches_through(self._count_kernel):
            yield

    def replay(self, run: Callable[[], None]) -> None:
        self.counts.graph_launches += 1
        self._is_in_graph = True
        run()
        self._is_in_graph = False

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        with self:
            if (parts := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                return parts
        name = operation.overloadpacket.__name__
        inputs = _tensors((arguments, keywords))
        if inputs and inputs[0].is_meta and (name == "_local_scalar_dense" or _is_host(keywords.get("device"))):
            self.counts.syncs += 1
            self.counts.bytes_to_host += inputs[0].nbytes
            return 1.0 if name == "_local_scalar_dense" else torch.ones_like(inputs[0], device="cpu")
        result = operation(*arguments, **keywords)
        outputs = _tensors(result)
        if not any(each.is_meta for each in outputs) or operation.is_view or name in _ALLOCATIONS:
            return result
        if name in ("copy_", "_to_copy") and not inputs[-1].is_meta:
            self.counts.uploads += 1
            if name == "copy_":
                self._step_inputs = inputs[-1].numpy()
        else:
            self._count_operation(name, inputs, outputs)
        return result

    def _count_operation(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name in _PRODUCTS:
            left, right = inputs[_PRODUCTS[name] :][:2]
            flops = 2 * left.numel() * right.shape[1]
            self.counts.fp8_flops += flops if name == "_scaled_mm" else 0
            self.counts.flops += 0 if name == "_scaled_mm" else flops
        if name in _LOOKUPS:
            inputs = [*outputs, *inputs[1:]]
        if name == "copy_":
            inputs = inputs[1:]
        self._add(name, KernelCost(moved=sum(each.nbytes for each in inputs + outputs)))

    def _count_kernel(self, kernel: Any, _launch: Any, arguments: Any, keywords: Any) -> None:
        self._add(kernel.fn.__name__, kernel_cost(kernel, arguments, keywords, self._values_of))

    def _values_of(self, part: Tensor) -> np.ndarray:
        return self._step_inputs[part.storage_offset() :][: len(part)]

    def _add(self, name: str, cost: KernelCost) -> None:
        counts = self.counts
        counts.bytes_by_operation[name] += cost.moved
        counts.flops += cost.flops
        counts.loaded_again += cost.loaded_again
        counts.kernels_in_graphs += self._is_in_graph
        counts.other_kernels += not self._is_in_graph


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _is_host(device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu"
