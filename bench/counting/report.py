"""Writes counts as Markdown tables."""

from collections import Counter
from collections.abc import Iterable

from counting.hardware import GIB, Card
from counting.records import ROWS, SHARED, TOKENS, UNSHARED, Setup, SetupCounts, StepCounts

_SETUP = "Model", "Type", "Engine"
_TRAFFIC = "Moved, GB", "Necessary, GB", "Tokens/s", "If all fused"
_OPERATIONS_SHOWN = 12


def heading(card: Card) -> str:
    return (
        f"Counted for one {card.name} with {card.memory / GIB:.2f} GiB. Nothing ran on a card.\n"
        f"The roofline assumes {card.bandwidth / 1e12:g} TB/s, and {card.flops / 1e12:g} TFLOP/s in bfloat16 or "
        f"{card.fp8_flops / 1e12:g} in FP8. `reference` is an engine of vllm-gaudi's design.\n"
    )


def memory_table(results: list[SetupCounts]) -> str:
    columns = "Rows", "Model, GiB", "Held, GiB", "Of that by graphs, GiB", "Peak", "Compilations"
    rows = [
        (
            *_names(each.setup),
            each.steps[UNSHARED].rows,
            f"{each.model_bytes / GIB:.1f}",
            f"{each.held_bytes / GIB:.1f}",
            "" if each.warm_up_bytes is None else f"{each.warm_up_bytes / GIB:.2f}",
            f"{each.peak_bytes / each.setup.card.memory:.1%}",
            "" if each.compilations is None else f"{each.compilations:,}",
        )
        for each in results
    ]
    return table("Memory and start-up", (*_SETUP, *columns), rows)


def step_table(steps: list[StepCounts]) -> str:
    title = f"A decode step of {ROWS} rows of {TOKENS:,} tokens, at temperature {UNSHARED.temperature:g}"
    columns = "Passes", "Weight reads", "Cache reads", "Syncs", "Bytes to host", *_TRAFFIC
    rows = [
        (
            *_names(step.setup),
            step.traffic.passes,
            f"{step.weight_reads:.2f}",
            f"{step.cache_reads:.2f}",
            step.host_syncs,
            f"{step.bytes_to_host:,}",
            *_traffic(step),
        )
        for step in steps
    ]
    return table(title, (*_SETUP, *columns), rows)


def shared_step_table(steps: list[StepCounts]) -> str:
    title = f"The same step, with the first {SHARED.shared_tokens} tokens shared"
    columns = "Temperature", "Prefix reads", "Moved / necessary without sharing", *_TRAFFIC
    rows = [
        (
            *_names(step.setup),
            f"{step.case.temperature:g}",
            f"{step.prefix_reads:.2f}",
            f"{step.traffic.moved / step.necessary_bytes_without_sharing:.4f}",
            *_traffic(step),
        )
        for step in steps
    ]
    return table(title, (*_SETUP, *columns), rows)


def operations_table(step: StepCounts) -> str:
    traffic = step.traffic
    title = (
        f"{', '.join(_names(step.setup))}, {step.case.shared_tokens} tokens shared, temperature "
        f"{step.case.temperature:g}: {traffic.weight_bytes / 1e9:.2f} GB of weights, {traffic.cache_bytes / 1e9:.2f} "
        f"of cache and {traffic.other_bytes / 1e9:.2f} of other tensors"
    )
    largest = Counter(step.bytes_by_operation).most_common(_OPERATIONS_SHOWN)
    return table(title, ("Operation", "Moved, GB"), [(name, f"{size / 1e9:.2f}") for name, size in largest])


def padding_table(padding: dict[str, float], has_data: bool) -> str:
    lengths = "their own lengths" if has_data else "seeded lengths from their distributions"
    title = f"Padding in the padded engine's prefill, on the five workloads with {lengths}"
    return table(title, tuple(padding), [[f"{share:.1%}" for share in padding.values()]])


def missed_table(missed: list[tuple[Setup, str]]) -> str:
    if not missed:
        return "No target is missed.\n"
    return table("Missed targets", (*_SETUP, "Target"), [(*_names(setup), target) for setup, target in missed])


def _traffic(step: StepCounts) -> tuple[str, ...]:
    return (
        f"{step.traffic.moved / 1e9:.1f}",
        f"{step.necessary_bytes / 1e9:.1f}",
        f"{step.tokens_per_second(step.traffic.moved):,.0f}",
        f"{step.tokens_per_second(step.traffic.stored_bytes):,.0f}",
    )


def _names(setup: Setup) -> tuple[str, str, str]:
    sizes = setup.sizes
    return sizes.name + (f", 1 of {sizes.ranks}" if sizes.ranks > 1 else ""), setup.dtype, setup.engine


def table(title: str, columns: tuple[str, ...], rows: Iterable[Iterable[object]]) -> str:
    cells = [list(columns), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
    return "\n".join([f"{title}:", "", *lines, ""])
