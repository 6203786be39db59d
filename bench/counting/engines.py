"""Counts a start and a full decode step of one of warmbatch's engines."""

from pathlib import Path

from habana_frameworks import card

from counting import workers
from counting.meter import count_step
from counting.records import (
    FINAL_TOKENS,
    ROWS,
    SHARED,
    SHARED_GREEDY,
    TOKENS,
    UNSHARED,
    Setup,
    SetupCounts,
    StepCase,
    StepCounts,
)
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.request import Sampling

# The counted step is each row's third token, so that no step's first-time work is in it.
_PROMPT_TOKENS = TOKENS - 2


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


def rows_of(case: StepCase) -> list[Sequence]:
    """Return a full batch of rows, whose prompts begin with the shared tokens and differ from there on."""
    params = SamplingParams(Sampling(temperature=case.temperature), max_tokens=FINAL_TOKENS - _PROMPT_TOKENS)
    own_tokens = _PROMPT_TOKENS - case.shared_tokens
    return [Sequence([3] * case.shared_tokens + [4 + row] * own_tokens, params, seed=row) for row in range(ROWS)]


def count_decode_step(setup: Setup, case: StepCase, started: workers.StartedWorker, rows: list[Sequence]) -> StepCounts:
    """Count the step in which the rows of the first batch have `TOKENS` tokens."""
    engine = started.worker.engine
    engine.add(rows)
    if isinstance(engine, PlannedEngine):
        _skip_prefill(engine)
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


def _skip_prefill(engine: PlannedEngine) -> None:
    """Have the scheduler admit all rows at once. With a chunked prefill they would all have different lengths."""
    scheduler = engine.scheduler
    budget = scheduler.token_budget
    scheduler.token_budget = ROWS * TOKENS
    scheduled = scheduler.schedule()
    for sequence, _ in scheduled.to_sample:
        sequence.append(0)
    scheduler.complete(scheduled)
    scheduler.token_budget = budget
