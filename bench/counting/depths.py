"""Counts a model's identical layers once.

A worker loads and sizes the whole model, and then runs two of its layers. Another runs three. Every further layer adds
what the third did. A test compares the result with that of running them all.
"""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from counting.processes import CountJob
from counting.records import Setup, SetupCounts

_DEPTH = 2  # With one layer, the first would also be the last.


def jobs_for(setup: Setup) -> list[CountJob]:
    if setup.engine == "reference":  # It has no warm-up, and so is quick to run whole.
        return [CountJob("counting.reference_counts:count_reference", setup)]
    return [job_at_depth(setup, depth) for depth in (_DEPTH, _DEPTH + 1)]


def job_at_depth(setup: Setup, depth: int) -> CountJob:
    return CountJob("counting.engines:count_engine", setup, (depth,))


def counts_of(setup: Setup, outcomes: dict[CountJob, Any]) -> SetupCounts | None:
    """Return the whole model's counts from the outcomes of `jobs_for`, or None if one of those failed."""
    counts = [outcomes[job] for job in jobs_for(setup)]
    if None in counts:
        return None
    return counts[0] if len(counts) == 1 else extended(*counts, setup.sizes.layers - _DEPTH)


def extended(first: Any, second: Any, layers: int) -> Any:
    """Return the counts of `first` with that many more layers, given that `second` has one more."""
    if isinstance(first, int):
        return first + layers * (second - first)
    if isinstance(first, dict):
        return {key: extended(value, second[key], layers) for key, value in first.items()}
    if is_dataclass(first):
        names = [field.name for field in fields(first)]
        return replace(first, **{name: extended(getattr(first, name), getattr(second, name), layers) for name in names})
    return first
