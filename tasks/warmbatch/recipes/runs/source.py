"""Where attempts come from: the rows of a table in turn, and what the samplers draw for each."""

import math
import random
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import accumulate, repeat
from typing import Any

import msgspec
import xxhash

from warmbatch.formats.table.columns import find_column
from warmbatch.formats.table.values.json_types import Shape, join, shape_of
from warmbatch.recipes.definition.quota import Quota
from warmbatch.recipes.definition.spec import Recipe, Sampler
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.state.records import RoundPlan, Run, StoredTable
from warmbatch.recipes.state.tables import TableRow, cycle_rows, read_rows
from warmbatch.recipes.steps.column_schema import UNKNOWN, ColumnSchema
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import Refused

_PIECE_ROWS = 5000
_PIECE_BYTES = 8 * 2**20
_EXAMPLES = 3

Draw = Callable[[int], Any]  # By the attempt's number.


def seed_of(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(parts))


def add_samplers(recipe: Recipe, flow: ColumnSchema, tables: dict[str, StoredTable]) -> None:
    for name, sampler in recipe.sample.items():
        with at("sample", name):
            flow.add(name, _shape(sampler, tables))


def draw_pieces(
    store: Store, run: Run, first_row: int, plan: RoundPlan, quota: Quota
) -> Iterator[list[RecipeRow | Rejection]]:
    recipe, width = run.recipe, quota.width
    most_bytes = _PIECE_BYTES if quota.is_bounded else _PIECE_BYTES // 32  # A list's rows each repeat their parent.
    draws = {name: _draw(store, run, name, sampler) for name, sampler in recipe.sample.items()}
    rows: Iterator[TableRow] = repeat({})
    if recipe.source:
        rows = cycle_rows(store, run.keys, run.tables[recipe.source.table], first_row + plan.first)
    piece: list[RecipeRow | Rejection] = []
    size = 0
    for attempt, row in zip(range(plan.first, plan.first + plan.attempts), rows, strict=False):
        if isinstance(row, str):
            piece.append(Rejection(RecipeRow([attempt], 0, {}), row))
        else:
            # By its content, so that a source row is in the same split in every run.
            filled = sorted((name, cell) for name, cell in row.items() if cell is not None)
            content = msgspec.json.encode(filled if recipe.source else (run.occasion.seed, attempt))
            drawn = {name: draw(attempt) for name, draw in draws.items()}
            piece.append(RecipeRow([attempt], xxhash.xxh3_64_intdigest(content), row | drawn))
            size += len(content) + len(msgspec.json.encode(drawn))
        if len(piece) * width >= _PIECE_ROWS or size * width >= most_bytes:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _shape(sampler: Sampler, tables: dict[str, StoredTable]) -> Shape:
    if sampler.combinations:
        return {name: reduce(join, map(shape_of, values)) for name, values in sampler.combinations.items()}
    if not (examples := sampler.examples):
        values = sampler.choice or sampler.range or []
        _check_count(sampler.count or 1, len(values))
        shape = reduce(join, map(shape_of, values))
        return [shape] if sampler.count else shape
    if (table := tables.get(examples.table)) is None:
        return [UNKNOWN]
    _check_count(sampler.count or _EXAMPLES, table.rows)
    column = examples.column and find_column(examples.column, list(table.shapes), "`examples`")
    return [table.shapes[column] if column else table.shapes]


def _check_count(count: int, values: int) -> None:
    if count > values:
        raise Refused(f"It cannot draw {count} different ones from {values}; lower `count`.")


def _draw(store: Store, run: Run, name: str, sampler: Sampler) -> Draw:
    def chance(attempt: int) -> Callable[[], float]:
        return random.Random(
            seed_of(run.occasion.seed, name, attempt)
        ).random  # The one method that Python keeps fixed.

    if sampler.combinations:
        return _combinations(sampler.combinations, seed_of(run.occasion.seed, name))
    if sampler.range:
        low, high = sampler.range
        if isinstance(low, int) and isinstance(high, int):
            return lambda attempt: min(high, low + int(chance(attempt)() * (high - low + 1)))
        return lambda attempt: low + chance(attempt)() * (high - low)
    values, count = sampler.choice or [], sampler.count
    if examples := sampler.examples:
        table = run.tables[examples.table]
        column = examples.column and find_column(examples.column, list(table.shapes), "`examples`")
        rows = (row for row in read_rows(store, run.keys, table) if not isinstance(row, str))
        values, count = [row[column] if column else row for row in rows], count or _EXAMPLES
        _check_count(count, len(values))
    edges = list(accumulate(sampler.weights or [1.0] * len(values)))
    if count:
        return lambda attempt: [values[place] for place in _places(edges, count, chance(attempt))]
    return lambda attempt: values[_places(edges, 1, chance(attempt))[0]]


def _places(edges: list[float], count: int, chance: Callable[[], float]) -> list[int]:
    """Different ones, each as likely as the stretch before its edge is long."""
    taken: dict[int, float] = {}  # With their weights.
    while len(taken) < count:
        point = chance() * (edges[-1] - sum(taken.values()))
        for place in sorted(taken):
            if point >= edges[place] - taken[place]:
                point += taken[place]
        place = bisect(edges, point) % len(edges)
        while place in taken:  # By rounding.
            place = (place + 1) % len(edges)
        taken[place] = edges[place] - (edges[place - 1] if place else 0)
    return list(taken)


def _combinations(lists: dict[str, list[Any]], seed: int) -> Draw:
    """Each comes once before any comes again. A stride near the golden section spreads them over every list."""
    total = math.prod(map(len, lists.values()))
    stride = total * 618_034 // 1_000_000
    while math.gcd(stride, total) != 1:
        stride += 1

    def draw(attempt: int) -> dict[str, Any]:
        number, drawn = (seed + attempt * stride) % total, {}
        for name, values in lists.items():
            number, place = divmod(number, len(values))
            drawn[name] = values[place]
        return drawn

    return draw
