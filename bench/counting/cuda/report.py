"""Counts the steps for an H100, and prints them as Markdown tables."""

from counting.cuda.host_time import step_seconds
from counting.cuda.steps import CACHED_TOKENS, CHUNK_TOKENS, CountedStep, CountedWorker
from counting.hardware import H100
from counting.models import ModelSizes
from counting.records import ROWS, SHARED, TOKENS, UNSHARED
from counting.report import table

_CASES = [UNSHARED, SHARED]
_DECODE_COLUMNS = (
    *("Type", "Shared tokens", "Graphs", "Kernels in it", "Other kernels", "Uploads", "Syncs", "Bytes to host"),
    *("Moved, GB", "Necessary, GB", "Ratio", "Without L2", "Tokens/s"),
)
_PREFILL_COLUMNS = (
    *("Type", "Cached tokens", "Kernels", "Moved, GB", "Without L2, GB"),
    *("TFLOP", "Necessary TFLOP", "Ratio", "Seconds"),
)


def print_counts(sizes: ModelSizes, dtypes: list[str], with_operations: bool) -> None:
    print(
        f"Counted for {sizes.name} on one {H100.name}. Nothing ran on a card.\nThe roofline assumes "
        f"{H100.bandwidth / 1e12:g} TB/s, and {H100.flops / 1e12:g} TFLOP/s in bfloat16 or {H100.fp8_flops / 1e12:g} "
        "in FP8.\n"
    )
    workers = {dtype: CountedWorker(sizes, dtype) for dtype in dtypes}
    decoding = {(dtype, case.shared_tokens): workers[dtype].decode(case) for dtype in dtypes for case in _CASES}
    rows = [(*key, *_decode_cells(step)) for key, step in decoding.items()]
    print(table(f"A decode step of {ROWS} rows of {TOKENS:,} tokens", _DECODE_COLUMNS, rows))
    rows = [
        (dtype, f"{cached:,}", *_prefill_cells(workers[dtype].prefill(cached)))
        for dtype in dtypes
        for cached in CACHED_TOKENS
    ]
    print(table(f"A prefill chunk of {CHUNK_TOKENS:,} tokens", _PREFILL_COLUMNS, rows))
    missed = [(*key, target) for key, step in decoding.items() for target in step.missed_in_decoding()]
    print(table("Missed targets", (*_DECODE_COLUMNS[:2], "Target"), missed) if missed else "No target is missed.\n")
    if with_operations:
        for (dtype, shared), step in decoding.items():
            largest = [(name, f"{size / 1e9:.3f}") for name, size in step.counts.bytes_by_operation.most_common(12)]
            print(table(f"{dtype}, {shared} tokens shared", ("Operation", "Moved, GB"), largest))


def print_host_time() -> None:
    rows = [(case.shared_tokens, f"{1000 * time:.1f}") for case, time in zip(_CASES, step_seconds(_CASES), strict=True)]
    print(table("The host's time for that decode step, measured here", ("Shared tokens", "Milliseconds"), rows))


def _decode_cells(step: CountedStep) -> tuple[object, ...]:
    counts = step.counts
    return (
        *(counts.graph_launches, counts.kernels_in_graphs, counts.other_kernels, counts.uploads, counts.syncs),
        f"{counts.bytes_to_host:,}",
        f"{counts.moved / 1e9:.1f}",
        f"{step.necessary_bytes / 1e9:.1f}",
        f"{counts.moved / step.necessary_bytes:.3f}",
        f"{(counts.moved + counts.loaded_again) / step.necessary_bytes:.3f}",
        f"{ROWS / step.seconds:,.0f}",
    )


def _prefill_cells(step: CountedStep) -> tuple[object, ...]:
    return (
        step.counts.other_kernels,
        f"{step.counts.moved / 1e9:.0f}",
        f"{(step.counts.moved + step.counts.loaded_again) / 1e9:.0f}",
        f"{step.flops / 1e12:.1f}",
        f"{step.necessary_flops / 1e12:.1f}",
        f"{step.flops / step.necessary_flops:.3f}",
        f"{step.seconds:.3f}",
    )
