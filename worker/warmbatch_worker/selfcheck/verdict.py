"""Decides whether rounding explains the differences, and if not, what the wrong rows have in common."""

import math
from collections.abc import Callable
from enum import StrEnum
from operator import attrgetter
from statistics import fmean, median

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.profile import SelfCheck
from warmbatch_worker.selfcheck.differences import RowDifferences

# docs/reference/models/self-check.md has the measurements behind these numbers.
_NOISE_FACTOR = 3
_FLOORS = {"float32": 0.01, "float16": 0.03, "bfloat16": 0.1}
_FP8_FLOOR = 0.6  # The plain pass has no FP8 cache or attention, so its noise leaves their rounding out.
_CEILING = 2.0  # However noisy a model is, answers that differ by more are another model's.
_VECTOR_SCALE = 0.2  # Floors and ceiling are in log-probability. This converts them to a distance between vectors.
_OUTLIER_SHARE = 1 / 8


class Symptom(StrEnum):
    NOT_FINITE = "It computed NaN or infinity"
    ADAPTER_ROWS = "Only rows with an adapter are wrong"
    SHARED_ROWS = "Only rows that share a prefix are wrong"
    UNSCORED_ROWS = "Only rows without log-probabilities are wrong"
    FULL_BATCH = "Only the rows of a full batch are wrong"
    LATER_BATCHES = "The first batch is right, and later ones are wrong"
    LATER_TOKENS = "The first token of an answer is right, and later ones are wrong"
    FROM_THE_START = "The answers are wrong from the start"


def tolerance_for(resolved: ResolvedConfig, found: list[RowDifferences]) -> float:
    settings = resolved.settings
    if settings.self_check_tolerance:
        return settings.self_check_tolerance
    has_8_bits = settings.quantize or settings.kv_cache_dtype == "fp8" or resolved.rounds_to_8_bits
    floor = _FP8_FLOOR if has_8_bits else _FLOORS[resolved.dtype]
    scale = _VECTOR_SCALE if resolved.embedding and not resolved.labels else 1.0
    return min(scale * floor + _NOISE_FACTOR * largest(found, attrgetter("noise")), scale * _CEILING)


def judge(resolved: ResolvedConfig, found: list[RowDifferences]) -> SelfCheck:
    return SelfCheck(
        positions=sum(len(each.differences) for each in found),
        difference=_rounded(largest(found, attrgetter("differences"))),
        tolerance=_rounded(tolerance_for(resolved, found)),
    )


def largest(found: list[RowDifferences], values_of: Callable[[RowDifferences], list[float]]) -> float:
    """Return the largest typical value of any row, or of the rows' first tokens, which prefill alone computes."""
    first_tokens = [values_of(each)[0] for each in found if each.has_first_token]
    return max(map(_typical, [*map(values_of, found), first_tokens]))


def symptom_of(found: list[RowDifferences], tolerance: float) -> Symptom:
    """Return what best describes the rows that are wrong."""
    if any(math.inf in each.differences for each in found):
        return Symptom.NOT_FINITE
    wrong = [each for each in found if _typical(each.differences) > tolerance]
    if not wrong:  # Then the first tokens are.
        return Symptom.FROM_THE_START
    rows = [each.row for each in wrong]
    is_any_scored = any(each.row.sequence.params.logprobs is not None for each in found)
    first_tokens = [each.differences[0] for each in wrong if each.has_first_token and not each.row.batch]
    holds = {
        Symptom.ADAPTER_ROWS: all(row.sequence.params.adapter for row in rows),
        Symptom.SHARED_ROWS: all(row.shares_prefix for row in rows),
        Symptom.UNSCORED_ROWS: is_any_scored and all(row.sequence.params.logprobs is None for row in rows),
        Symptom.FULL_BATCH: all(row.is_in_full_batch for row in rows),
        Symptom.LATER_BATCHES: all(row.batch for row in rows),
        Symptom.LATER_TOKENS: bool(first_tokens) and median(first_tokens) <= tolerance,
    }
    return next((symptom for symptom in holds if holds[symptom]), Symptom.FROM_THE_START)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _typical(values: list[float]) -> float:
    """Return the mean without the largest few, since rounding may send a token to another expert. A NaN stays in."""
    if math.inf in values:
        return math.inf
    kept = sorted(values)[: len(values) - int(_OUTLIER_SHARE * len(values))]
    return fmean(kept or [0.0])
