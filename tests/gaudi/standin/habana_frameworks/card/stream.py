"""The order of work on the card.

In lazy mode, operations gather until a `mark_step` or a sync, and are then compiled as one graph. Here they are
computed at once, and gather only to tell whether that graph is new.
"""

from typing import NamedTuple

from habana_frameworks.card import meter, recipes
from habana_frameworks.card.calls import Call
from habana_frameworks.card.specification import spec
from habana_frameworks.card.tensors import Layout


class Operation(NamedTuple):
    call: Call
    outputs: tuple[Layout, ...]
    serials: list[int]  # The buffers of the inputs, and then those of the outputs.
    is_computed: bool


_pending = []
recording = None  # The HPU graph that is being captured.


def submit(operation, buffers):
    if recording:
        recording.add(operation, buffers)
    if operation.call.is_allocation:
        return
    if spec.lazy:
        _pending.append(operation)
    if meter.active:
        meter.add_operation(*operation[:3])


def mark_step():
    if not _pending:
        return
    numbers = {}
    graph = tuple(
        (operation.call.signature, *[numbers.setdefault(serial, len(numbers)) for serial in operation.serials])
        for operation in _pending
    )
    recipes.need(graph, (operation.call.name for operation in _pending))
    _pending.clear()
    if recording:
        recording.end_step()


def synchronize(bytes_to_host=0):
    mark_step()
    meter.add(host_syncs=1, bytes_to_host=bytes_to_host)
