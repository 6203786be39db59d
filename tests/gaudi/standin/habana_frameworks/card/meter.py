"""Counts of what the card does."""

from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from habana_frameworks.card.buffers import memory
from habana_frameworks.card.costs import cost_of
from habana_frameworks.card.tensors import Layout, buffer_of

active = memory.meters


class Access(NamedTuple):
    serial: int  # Of the buffer.
    size: int  # The bytes touched.
    layout: Layout


@dataclass
class Counts:
    peak_bytes: int = 0
    matrix_flops: int = 0
    host_syncs: int = 0
    bytes_to_host: int = 0
    bytes_from_host: int = 0
    collective_bytes: int = 0
    compilations: int = 0
    captures: int = 0  # Of HPU graphs.
    # How often a compiled graph wrote one of its inputs by copying the whole of it.
    copied_inputs: int = 0
    # These five are by the operator's name, such as "index_copy_".
    operations: Counter = field(default_factory=Counter)
    bytes_by_operation: Counter = field(default_factory=Counter)
    flops_by_operation: Counter = field(default_factory=Counter)
    cpu_fallbacks: Counter = field(default_factory=Counter)
    eager_fallbacks: Counter = field(default_factory=Counter)
    # These two are by the buffer's serial number.
    reads: Counter = field(default_factory=Counter, repr=False)
    writes: Counter = field(default_factory=Counter, repr=False)
    listener: Callable | None = field(default=None, repr=False)

    @property
    def bytes_read(self):
        return self.reads.total()

    @property
    def bytes_written(self):
        return self.writes.total()

    def bytes_read_from(self, tensors):
        """Count the reads of these tensors' storages, through any view."""
        return sum(self.reads[buffer.serial] for buffer in set(map(buffer_of, tensors)))

    def bytes_written_to(self, tensors):
        return sum(self.writes[buffer.serial] for buffer in set(map(buffer_of, tensors)))

    def times_read(self, tensors):
        buffers = set(map(buffer_of, tensors))
        return sum(self.reads[buffer.serial] for buffer in buffers) / sum(buffer.size for buffer in buffers)


@contextmanager
def count(listener=None):
    """Count what happens inside the block. Blocks may nest.

    The listener is called for each operation with its name, and the lists of what it reads and writes.
    """
    counts = Counts(peak_bytes=memory.in_use, listener=listener)
    active.append(counts)
    try:
        yield counts
    finally:
        active[:] = [each for each in active if each is not counts]


def add(**amounts):
    for counts in active:
        for name, amount in amounts.items():
            setattr(counts, name, getattr(counts, name) + amount)


def add_operation(call, outputs, serials):
    """`serials` names the buffers of the inputs, and then those of the outputs."""
    cost = cost_of(call, outputs)
    for counts in active:
        counts.operations[call.name] += 1
        counts.bytes_by_operation[call.name] += sum(cost.read) + sum(cost.written)
        counts.matrix_flops += cost.flops
        counts.flops_by_operation[call.name] += cost.flops
        if call.is_collective:
            counts.collective_bytes += max(cost.read, default=0)
        for serial, size in zip(serials, cost.read, strict=False):
            counts.reads[serial] += size
        for serial, size in zip(serials, cost.written, strict=True):
            counts.writes[serial] += size
        if counts.listener:
            layouts = call.layouts + outputs
            reads, writes = (map(Access, serials, sizes, layouts) for sizes in (cost.read, cost.written))
            counts.listener(call.name, [each for each in reads if each.size], [each for each in writes if each.size])
