"""The rows of the counted decode step, and those that FP8 is calibrated on."""

from counting.records import FINAL_TOKENS, ROWS, TOKENS, StepCase
from warmbatch_worker.config.settings import Fp8Settings
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.request import Request, Sampling

# The counted step is each row's third token, so that no step's first-time work is in it.
_PROMPT_TOKENS = TOKENS - 2
# Scales change no count, so the calibration is as short as can be, and its result is not judged.
CALIBRATION = Fp8Settings(prompts=(Request([[3, 4]], seed=0), Request([[5, 6]], seed=0)), min_agreement=0.0)


def rows_of(case: StepCase) -> list[Sequence]:
    """Return a full batch of rows, whose prompts begin with the shared tokens and differ from there on."""
    params = SamplingParams(Sampling(temperature=case.temperature), max_tokens=FINAL_TOKENS - _PROMPT_TOKENS)
    own_tokens = _PROMPT_TOKENS - case.shared_tokens
    return [Sequence([3] * case.shared_tokens + [4 + row] * own_tokens, params, seed=row) for row in range(ROWS)]


def skip_prefill(engine: PlannedEngine) -> None:
    """Have the scheduler admit all rows at once. With a chunked prefill they would all have different lengths."""
    scheduler = engine.scheduler
    budget = scheduler.token_budget
    scheduler.token_budget = ROWS * TOKENS
    scheduled = scheduler.schedule()
    for sequence, _ in scheduled.to_sample:
        sequence.append(0)
    scheduler.complete(scheduled)
    scheduler.token_budget = budget
