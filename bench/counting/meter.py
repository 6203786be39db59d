"""Counts one step on the stand-in, and tells the weights' and the cache's bytes from the others.

It knows nothing of the engine, so all engines are counted alike.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from habana_frameworks import card
from habana_frameworks.card.costs import FLOPS
from habana_frameworks.card.meter import Access
from habana_frameworks.card.tensors import buffer_of
from torch import Tensor

from counting.models import ModelSizes
from counting.records import Setup, StepCase, StepCounts, Traffic


class _TracedOperation(NamedTuple):
    name: str
    reads: list[Access]
    writes: list[Access]


def count_step(setup: Setup, case: StepCase, step: Callable[[], int], matrices: Iterable[Tensor]) -> StepCounts:
    """Run `step`, which returns its number of rows. `matrices` are the weights that it should read whole."""
    trace: list[_TracedOperation] = []
    with card.count(lambda *operation: trace.append(_TracedOperation(*operation))) as counts:
        rows = step()
    fp8_flops = sum(flops for name, flops in counts.flops_by_operation.items() if name.startswith("fp8_"))
    return StepCounts(
        setup=setup,
        rows=rows,
        case=case,
        traffic=_traffic(trace, {buffer_of(each).serial for each in matrices}, _cache_buffers(trace, setup.sizes)),
        flops=counts.matrix_flops - fp8_flops,
        fp8_flops=fp8_flops,
        host_syncs=counts.host_syncs,
        bytes_to_host=counts.bytes_to_host,
        compilations=counts.compilations,
        bytes_by_operation=dict(counts.bytes_by_operation),
    )


def _cache_buffers(trace: list[_TracedOperation], sizes: ModelSizes) -> set[int]:
    """Return the buffers that were there before the step, and into which it writes a part, in units of a head."""
    made: set[int] = set()
    found: set[int] = set()
    widths = sizes.head_size, sizes.head_size * sizes.kv_heads // sizes.ranks
    for operation in trace:
        for serial, size, layout in operation.writes:
            if size == layout.distinct_bytes:
                made.add(serial)
            elif serial not in made and layout.shape[-1] in widths:
                found.add(serial)
    return found


def _traffic(trace: list[_TracedOperation], weights: set[int], cache: set[int]) -> Traffic:
    """Follow the weights and the cache through every copy, cast or gather, as far as the products that use them."""
    kinds = dict.fromkeys(weights, "weights") | dict.fromkeys(cache, "cache")
    moved: Counter[str | None] = Counter()
    values_read: Counter[str | None] = Counter()
    readers: Counter[int] = Counter()
    stored = 0
    for name, reads, writes in trace:
        source = next(filter(None, (kinds.get(access.serial) for access in reads)), None)
        if source and name not in FLOPS:
            kinds |= {access.serial: source for access in writes if access.serial not in kinds}
        for serial, size, layout in reads:
            values_read[kinds.get(serial)] += size // layout.dtype.itemsize
        readers.update({access.serial for access in reads} & weights)
        for serial, size, _ in reads + writes:
            moved[kinds.get(serial)] += size
            stored += size if serial in weights or serial in cache else 0
    fetches = [access for operation in trace for access in operation.reads if access.serial in cache]
    return Traffic(
        weight_bytes=moved["weights"],
        cache_bytes=moved["cache"],
        other_bytes=moved[None],
        stored_bytes=stored,
        weight_values_read=values_read["weights"],
        cache_values_read=values_read["cache"],
        cache_values_fetched=sum(size // layout.dtype.itemsize for _, size, layout in fetches),
        cache_value_bytes=max(layout.dtype.itemsize for _, _, layout in fetches),
        passes=max(readers.values()),
    )
