"""Writes counts as Markdown tables."""

from collections.abc import Iterable

from counting.hardware import GIB, Card
from counting.records import ROWS, SHARED_TOKENS, TOKENS, Setup, SetupCounts, StepCounts

_SETUP = "Model", "Type", "Engine"
_OPERATIONS_SHOWN = 12


def heading(card: Card) -> str:
    return (
        f"Counted for one {card.name} with {card.memory / GIB:.2f} GiB. Nothing ran on a card.\n"
        f"The roofline assumes {card.bandwidth / 1e12:g} TB/s, and {card.flops / 1e12:g} TFLOP/s in bfloat16 or "
        f"{card.fp8_flops / 1e12:g} in FP8. `reference` is an engine of vllm-gaudi's design.\n"
    )


def memory_table(results: list[SetupCounts]) -> str:
    columns = "Rows", "Weights, GiB", "Held, GiB", "Of that by graphs, GiB", "Peak", "Compilations"
    rows = [
        (
            *_names(each.setup),
            each.unshared.rows,
            f"{each.weight_bytes / GIB:.1f}",
            f"{each.held_bytes / GIB:.1f}",
            f"{each.warm_up_bytes / GIB:.2f}",
            f"{each.peak_bytes / each.setup.card.memory:.1%}",
            "not counted" if each.compilations is None else f"{each.compilations:,}",
        )
        for each in results
    ]
    return _table("Memory and start-up", (*_SETUP, *columns), rows)


def step_table(steps: list[StepCounts]) -> str:
    title = f"A decode step of up to {ROWS} rows of {TOKENS:,} tokens"
    if steps[0].shared_tokens:
        title += f", {SHARED_TOKENS} of them shared"
    columns = (
        *("Passes", "Weight reads", "Cache reads", "Moved, GB", "Necessary, GB"),
        *(["Moved / necessary unshared"] if steps[0].shared_tokens else []),
        *("Syncs", "Bytes to host", "Tokens/s", "If fused"),
    )
    rows = [
        (
            *_names(step.setup),
            step.traffic.passes,
            f"{step.weight_reads:.2f}",
            f"{step.cache_reads:.2f}",
            f"{step.traffic.moved / 1e9:.1f}",
            f"{step.necessary_bytes / 1e9:.1f}",
            *([f"{step.traffic.moved / step.necessary_bytes_without_sharing:.2f}"] if step.shared_tokens else []),
            step.host_syncs,
            f"{step.bytes_to_host:,}",
            f"{step.tokens_per_second(step.traffic.moved):,.0f}",
            f"{step.tokens_per_second(step.traffic.stored_bytes):,.0f}",
        )
        for step in steps
    ]
    return _table(title, (*_SETUP, *columns), rows)


def operations_table(step: StepCounts) -> str:
    traffic = step.traffic
    title = (
        f"{', '.join(_names(step.setup))}, {step.shared_tokens} tokens shared: {traffic.weight_bytes / 1e9:.1f} GB of "
        f"weights, {traffic.cache_bytes / 1e9:.1f} of cache and {traffic.other_bytes / 1e9:.1f} of other tensors"
    )
    largest = list(step.bytes_by_operation.items())[:_OPERATIONS_SHOWN]
    return _table(title, ("Operation", "Moved, GB"), [(name, f"{size / 1e9:.2f}") for name, size in largest])


def padding_table(padding: dict[str, float], has_data: bool) -> str:
    lengths = "their own lengths" if has_data else "seeded lengths from their distributions"
    title = f"Padding in the padded engine's prefill, on the five workloads with {lengths}"
    return _table(title, tuple(padding), [[f"{share:.1%}" for share in padding.values()]])


def _names(setup: Setup) -> tuple[str, str, str]:
    sizes = setup.sizes
    return sizes.name + (f", 1 of {sizes.ranks}" if sizes.ranks > 1 else ""), setup.dtype, setup.engine


def _table(title: str, columns: tuple[str, ...], rows: Iterable[Iterable[object]]) -> str:
    cells = [list(columns), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
    return "\n".join([f"{title}:", "", *lines, ""])
