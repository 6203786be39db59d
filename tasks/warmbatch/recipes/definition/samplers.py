"""The samplers under `sample`: their keys, the type of their column, and the value that each draws for an attempt."""

import math
import random
import re
from bisect import bisect
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import accumulate
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from warmbatch.formats.table.columns import find_column
from warmbatch.formats.table.values.json_types import JsonType, common_type, json_type_of
from warmbatch.jobs.options import Options
from warmbatch.recipes.state.records import Run, StoredTable
from warmbatch.recipes.state.seeds import seed_of
from warmbatch.recipes.state.tables import readable_rows
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.recipes.steps.fields import TableColumn, short_for
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused

_DEFAULT_EXAMPLES = 3
_KINDS = ("choice", "range", "combinations", "examples")
_NOT_TEXT = re.compile(r"(?i)true|false|null|[-+]?\d*\.?\d+")

Weight = Annotated[float, Field(gt=0, le=1e15)]
_Values = Annotated[list[Any], Field(min_length=1)]
Draw = Callable[[int], Any]  # It is given the attempt's number.


class SamplerSpec(Options):
    choice: _Values | None = None
    weights: list[Weight] | None = None
    range: Annotated[list[Any], Field(min_length=2, max_length=2)] | None = None
    combinations: Annotated[dict[str, _Values], Field(min_length=1)] | None = None
    examples: Annotated[TableColumn, short_for("table")] | None = None
    count: Annotated[int, Field(gt=0, le=10_000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, given: Any) -> Any:
        """Take a plain list as `choice`, and a mapping under `choice` as the choices with their weights."""
        if isinstance(given, list):
            return {"choice": given}
        if not isinstance(given, dict) or not isinstance(given.get("choice"), dict) or "weights" in given:
            return given
        weighted = given["choice"]
        for key in weighted:
            if _NOT_TEXT.fullmatch(key):
                raise ValueError(f"would take the key {key} as text; write `choice: [...]` and `weights: [...]`")
        return given | {"choice": list(weighted), "weights": list(weighted.values())}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"should have exactly one of {', '.join(_KINDS)}")
        if self.weights is not None and len(self.weights) != len(self.choice or ()):
            raise ValueError("should have one weight for each choice")
        if self.count and (self.range or self.combinations):
            raise ValueError("can have a count only with choice or examples")
        if (ends := self.range) and not (all(type(end) in (int, float) for end in ends) and ends[0] <= ends[1]):
            raise ValueError("should have two numbers as its range, the lower first")
        return self


def sampled_type(sampler: SamplerSpec, tables: dict[str, StoredTable]) -> JsonType:
    """Check the sampler, and return the type of the column that it makes."""
    if sampler.combinations:
        return {name: _common_type(values) for name, values in sampler.combinations.items()}
    if sampler.examples:
        table = tables.get(sampler.examples.table)
        if table is None:
            return [UNKNOWN]
        _check_count(sampler.count or _DEFAULT_EXAMPLES, table.rows)
        column = _examples_column(sampler.examples, table)
        return [table.column_types[column] if column else table.column_types]
    values = sampler.choice or sampler.range or []
    _check_count(sampler.count or 1, len(values))
    return [_common_type(values)] if sampler.count else _common_type(values)


def make_draw(store: Store, run: Run, name: str, sampler: SamplerSpec) -> Draw:
    """Return the function that gives the column's value for an attempt. It depends only on the run's seed."""

    def random_for(attempt: int) -> Callable[[], float]:
        # `random` is the one method whose results Python keeps the same from version to version.
        return random.Random(seed_of(run.context.seed, name, attempt)).random

    if sampler.combinations:
        return _combinations(sampler.combinations, seed_of(run.context.seed, name))
    if sampler.range:
        low, high = sampler.range
        if isinstance(low, int) and isinstance(high, int):
            return lambda attempt: min(high, low + int(random_for(attempt)() * (high - low + 1)))
        return lambda attempt: low + random_for(attempt)() * (high - low)
    values = sampler.choice or []
    count = sampler.count
    if sampler.examples:
        table = run.tables[sampler.examples.table]
        column = _examples_column(sampler.examples, table)
        values = [row[column] if column else row for row in readable_rows(store, run.keys, table)]
        count = count or _DEFAULT_EXAMPLES
        _check_count(count, len(values))
    edges = list(accumulate(sampler.weights or [1.0] * len(values)))
    if count:
        return lambda attempt: [values[index] for index in _distinct_indexes(edges, count, random_for(attempt))]
    return lambda attempt: values[_distinct_indexes(edges, 1, random_for(attempt))[0]]


def _common_type(values: Iterable[Any]) -> JsonType:
    return reduce(common_type, map(json_type_of, values))


def _examples_column(examples: TableColumn, table: StoredTable) -> str | None:
    return find_column(examples.column, list(table.column_types), "`examples`") if examples.column else None


def _check_count(count: int, values: int) -> None:
    if count > values:
        raise Refused(f"It cannot draw {count} different ones from {values}; lower `count`.")


def _distinct_indexes(edges: list[float], count: int, uniform: Callable[[], float]) -> list[int]:
    """Draw indexes without replacement. `edges` are the running sums of their weights."""
    taken: dict[int, float] = {}  # The weight of each index that has been drawn.
    while len(taken) < count:
        point = uniform() * (edges[-1] - sum(taken.values()))
        for index in sorted(taken):
            if point >= edges[index] - taken[index]:
                point += taken[index]
        index = bisect(edges, point) % len(edges)
        while index in taken:  # Only rounding can lead here.
            index = (index + 1) % len(edges)
        taken[index] = edges[index] - (edges[index - 1] if index else 0)
    return list(taken)


def _combinations(lists: dict[str, list[Any]], seed: int) -> Draw:
    """Draw each combination once before any comes again. A stride near the golden section varies every list."""
    total = math.prod(map(len, lists.values()))
    stride = total * 618_034 // 1_000_000
    while math.gcd(stride, total) != 1:
        stride += 1

    def draw(attempt: int) -> dict[str, Any]:
        number = (seed + attempt * stride) % total
        drawn = {}
        for name, values in lists.items():
            number, index = divmod(number, len(values))
            drawn[name] = values[index]
        return drawn

    return draw
