"""The card's memory. Each storage on the card has one buffer, which is freed with its last user."""

import itertools

import torch

from habana_frameworks.card.specification import spec

# On meta backing these are the largest buffers with values: enough for ids and masks, and too small for weights.
_MOST_FLOAT_BYTES = 2**18
_MOST_INTEGER_BYTES = 2**24


class Memory:
    def __init__(self):
        self.in_use = 0
        self.peak = 0
        self.meters = []

    def reach(self, size):
        """Note that `size` more bytes are needed for a moment, or fail as the bridge does."""
        needed = self.in_use + size
        if needed > spec.memory:
            raise RuntimeError(f"Allocation failed for size::{size} ({size / 2**20:g})MB")
        self.peak = max(self.peak, needed)
        for counts in self.meters:
            counts.peak_bytes = max(counts.peak_bytes, needed)


memory = Memory()
_serials = itertools.count(1)


class Buffer:
    """`values` is a CPU tensor whose storage has the contents, or None if they are not kept."""

    __slots__ = ("__weakref__", "is_cleared", "serial", "size", "values")

    def __init__(self, size, values):
        self.size = 0  # If the allocation fails, there is nothing to free.
        memory.reach(size)
        memory.in_use += size
        self.size, self.values, self.serial, self.is_cleared = size, values, next(_serials), False

    def clear(self):
        """Free the memory although tensors may still refer to it."""
        memory.in_use -= self.size
        self.size, self.values, self.is_cleared = 0, None, True

    def __del__(self, memory=memory):  # The module's globals may be gone at exit.
        memory.in_use -= self.size


def keeps_values(size, dtype):
    return spec.backing == "cpu" or size <= (_MOST_FLOAT_BYTES if dtype.is_floating_point else _MOST_INTEGER_BYTES)


def zeros(size):
    return torch.zeros(size, dtype=torch.uint8, device="cpu")
