"""Counts a start and a full decode step of one of warmbatch's engines."""

from pathlib import Path

from habana_frameworks import card

from counting import workers
from counting.meter import count_step
from counting.records import (
    SHARED,
    SHARED_GREEDY,
    TOKENS,
    UNSHARED,
    Setup,
    SetupCounts,
    StepCase,
    StepCounts,
)
from counting.rows import rows_of, skip_prefill
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.planned.engine import PlannedEngine


def count_engine(setup: Setup, folder: Path, depth: int) -> SetupCounts:
    """Count with the default settings, running only the first `depth` layers."""
    return count_worker(setup, workers.start(setup, workers.default_settings(setup), folder, depth))


def count_worker(setup: Setup, started: workers.StartedWorker) -> SetupCounts:
    cases = [UNSHARED, SHARED, SHARED_GREEDY] if setup.engine == "planned" else [UNSHARED]
    steps = {case: count_decode_step(setup, case, started, rows_of(case)) for case in cases}
    return SetupCounts(
        setup=setup,
        model_bytes=started.model_bytes,
        held_bytes=card.memory.in_use,
        warm_up_bytes=started.warm_up_bytes,
        peak_bytes=card.memory.peak,
        compilations=started.compilations,
        steps=steps,
    )


def count_decode_step(setup: Setup, case: StepCase, started: workers.StartedWorker, rows: list[Sequence]) -> StepCounts:
    """Count the step in which the rows of the first batch have `TOKENS` tokens."""
    engine = started.worker.engine
    engine.add(rows)
    if isinstance(engine, PlannedEngine):
        skip_prefill(engine)
    while not any(len(row.prompt) + len(row.tokens) == TOKENS for row in rows):
        engine.step()

    def step() -> int:
        engine.step()
        return sum(len(row.prompt) + len(row.tokens) > TOKENS for row in rows)

    embedding = started.model.get_input_embeddings().weight
    matrices = [each for each in started.model.parameters() if each.dim() == 2 and each is not embedding]
    counts = count_step(setup, case, step, matrices)
    engine.reset()
    return counts
