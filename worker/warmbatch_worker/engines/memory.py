"""Tells a step that ran out of memory from one that failed otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from warmbatch_worker.errors import OutOfMemory

_MESSAGES = ("can't allocate", "Allocation failed")  # On a CPU and on Gaudi, torch has no class for it.


@contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_class = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not has_class and not any(message in str(error) for message in _MESSAGES):
            raise
        message = "The device ran out of memory; lower --max-num-batched-tokens or --kv-cache-memory-bytes."
        raise OutOfMemory(message) from None
