"""Counts a start and a full decode step of one of warmbatch's engines."""

from pathlib import Path
from typing import Any

from habana_frameworks import card

from counting import workers
from counting.meter import count_step
from counting.records import FINAL_TOKENS, ROWS, SHARED_TOKENS, TOKENS, Setup, SetupCounts, StepCounts
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.request import Sampling

# The counted step is each row's third token, so that no step's first-time work is in it.
_PROMPT_TOKENS = TOKENS - 2


def count_engine(setup: Setup, folder: Path) -> SetupCounts:
    in_use: dict[str, int] = {}
    compiled: dict[str, int] = {}
    with card.count() as whole:

        def on_phase(name: str, _: Any) -> None:
            in_use[name] = card.memory.in_use
            compiled[name] = whole.compilations

        started = workers.start(setup, workers.default_settings(setup), folder, on_phase)
    warm_up_bytes = card.memory.in_use - in_use["warm_up"]
    unshared = count_decode_step(setup, started, rows_of(0), 0)
    shared = None
    if setup.engine == "planned":
        shared = count_decode_step(setup, started, rows_of(SHARED_TOKENS), SHARED_TOKENS)
    return SetupCounts(
        setup=setup,
        weight_bytes=sum(parameter.nbytes for parameter in started.model.parameters()),
        held_bytes=card.memory.in_use,
        warm_up_bytes=warm_up_bytes,
        peak_bytes=card.memory.peak,
        compilations=whole.compilations - compiled["graphs"],
        unshared=unshared,
        shared=shared,
    )


def rows_of(shared_tokens: int) -> list[Sequence]:
    """Return a full batch of rows, whose prompts begin with that many equal tokens and differ from there on."""
    params = SamplingParams(Sampling(), max_tokens=FINAL_TOKENS - _PROMPT_TOKENS)
    return [
        Sequence([3] * shared_tokens + [4 + row] * (_PROMPT_TOKENS - shared_tokens), params, seed=row)
        for row in range(ROWS)
    ]


def count_decode_step(setup: Setup, started: workers.StartedWorker, rows: list[Sequence], shared: int) -> StepCounts:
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
    counts = count_step(setup, step, matrices, shared)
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
