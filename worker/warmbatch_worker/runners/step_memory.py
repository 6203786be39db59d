"""Measures the memory that a step works in, so that the KV cache can have the rest."""

import math
from collections.abc import Callable

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, LOGIT_ROWS, ModelBackend
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.profile import DeviceMemory


def working_bytes(backend: ModelBackend, memory: Callable[[], DeviceMemory], tokens: int, context: int) -> int:
    """Run the largest step, and return the memory that it took. The cache must be allocated again afterwards."""
    step = Step()
    blocks = 0
    for start in range(0, tokens, context):
        length = min(context, tokens - start)
        needed = math.ceil(length / BLOCK_SIZE)
        step.spans.append(Span(0, length, list(range(blocks, blocks + needed))))
        blocks += needed
    step.tokens.extend([0] * tokens)
    step.outputs.extend(range(min(tokens, LOGIT_ROWS)))
    backend.allocate(blocks)
    before = memory()
    backend.profile_run(step)
    after = memory()
    # An earlier peak, from loading, hides the step's. Then what it has kept is all that can be seen.
    return max(0, (after.peak if after.peak > before.peak else after.in_use) - before.in_use)
