"""Where attempts come from: the rows of the source table in turn, and what the samplers draw for each."""

from collections.abc import Iterator
from itertools import repeat

import msgspec
import xxhash

from warmbatch.recipes.definition.pipeline import Pipeline
from warmbatch.recipes.definition.samplers import make_draw
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.state.records import RoundPlan, Run
from warmbatch.recipes.state.tables import TableRow, cycle_rows
from warmbatch.storage.store.base import Store

# A batch is sized so that it stays within these at the step where it has the most rows.
_BATCH_ROWS = 5000
_BATCH_BYTES = 8 * 2**20


def draw_batches(
    store: Store, run: Run, pipeline: Pipeline, plan: RoundPlan, first_row: int
) -> Iterator[list[RecipeRow | Rejection]]:
    """Yield a round's attempts in batches. `first_row` is the source row of the run's first attempt."""
    recipe = pipeline.recipe
    fan_out = pipeline.quota.peak_rows_per_attempt
    # Each row that is made of a list repeats the other cells of its parent.
    max_bytes = _BATCH_BYTES if pipeline.quota.is_bounded else _BATCH_BYTES // 32
    draws = {name: make_draw(store, run, name, sampler) for name, sampler in recipe.sample.items()}
    rows: Iterator[TableRow] = repeat({})
    if recipe.source:
        rows = cycle_rows(store, run.keys, run.tables[recipe.source.table], first_row + plan.first_attempt)
    batch: list[RecipeRow | Rejection] = []
    size = 0
    for attempt, row in zip(range(plan.first_attempt, plan.first_attempt + plan.attempts), rows, strict=False):
        if isinstance(row, str):
            batch.append(Rejection(RecipeRow(path=[attempt], origin=0, cells={}), reason=row))
        else:
            # The origin is a digest of the content, so that a source row is in the same split in every run.
            filled = sorted((name, cell) for name, cell in row.items() if cell is not None)
            content = msgspec.json.encode(filled if recipe.source else (run.context.seed, attempt))
            drawn = {name: draw(attempt) for name, draw in draws.items()}
            batch.append(RecipeRow(path=[attempt], origin=xxhash.xxh3_64_intdigest(content), cells=row | drawn))
            size += len(content) + len(msgspec.json.encode(drawn))
        if len(batch) * fan_out >= _BATCH_ROWS or size * fan_out >= max_bytes:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
