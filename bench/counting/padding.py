"""Counts the positions that the padded engine's prefill computes for the five workloads."""

from pathlib import Path

from habana_frameworks import card
from habana_frameworks.card.meter import Access

from counting import workers
from counting.records import Setup
from counting.workload_lengths import RowLengths, drawn_lengths, real_lengths
from warmbatch_worker.engines.base import Engine, SamplingParams, Sequence
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.request import Sampling


def count_padding(setup: Setup, folder: Path, data: Path | None) -> dict[str, float]:
    """Return the share of padding by workload. Batches are sized for the whole model, and run on one layer."""
    started = workers.start(setup, workers.default_settings(setup), folder, depth=1)
    lengths = real_lengths(data) if data else drawn_lengths()
    return {name: padded_share(started.worker.engine, rows) for name, rows in lengths.items()}


def padded_share(engine: Engine, rows: list[RowLengths]) -> float:
    """Run the rows to their end, and return the share of the prefill's positions that were not a prompt's tokens."""
    positions = 0

    def note_prefill(name: str, _: list[Access], writes: list[Access]) -> None:
        nonlocal positions
        if name == "embedding" and (shape := writes[0].layout.shape)[1] > 1:
            positions += shape[0] * shape[1]

    greedy = Sampling(temperature=0.0)
    sequences = [Sequence([3] * row.prompt, SamplingParams(greedy, row.answer), seed=0) for row in rows]
    with card.count(note_prefill):
        run_to_end(engine, sequences)
    # An engine may leave a prompt's last token to a decode step, so that token is never counted as useful.
    return 1 - sum(row.prompt - 1 for row in rows) / positions
