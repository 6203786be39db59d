"""Takes a run as far as it goes without a model. It keeps nothing, so anyone may call it at any time, and again."""

import time
from functools import reduce

from warmbatch.formats.table.values.json_types import join
from warmbatch.recipes.definition.pipeline import Pipeline
from warmbatch.recipes.runs.create import check_not_overtaken, current_baseline
from warmbatch.recipes.runs.rounds import RoundRunner, Watcher
from warmbatch.recipes.state.records import Baseline, RoundPlan, RoundResult, Run, RunEnd, round_results
from warmbatch.recipes.state.status import count_steps
from warmbatch.storage import records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import CorruptRecord


def advance(store: Store, run: Run, pipeline: Pipeline, watch: Watcher = lambda *_: None) -> RunEnd:
    """Raises `Waiting` for each job in turn, until the run has its rows or has reached a limit."""
    check_not_overtaken(store, run)
    if end := records.read(store, run.keys.end, RunEnd):
        return end
    basis = records.read(store, run.keys.basis, Baseline) or records.create_if_absent(
        store, run.keys.basis, current_baseline(store, run)
    )
    past, quota = list(round_results(store, run.id)), pipeline.quota
    while not quota.is_met(past) and not quota.limit_reached(past):
        keys = run.keys.round(len(past))
        plan = records.create_if_absent(
            store, keys.plan, RoundPlan(sum(each.attempts for each in past), quota.next_size(past))
        )
        missing = quota.rows and quota.rows - sum(each.accepted for each in past)
        try:
            past.append(RoundRunner(store, run, pipeline, basis, len(past), watch).go(plan, missing))
        except CorruptRecord:  # Unless another has finished the round, and cleared its work away.
            if (outcome := records.read(store, keys.outcome, RoundResult)) is None:
                raise
            past.append(outcome)
        store.delete_all(keys.work)
    return records.create_if_absent(store, run.keys.end, _end(store, run, pipeline, basis, past))


def _end(store: Store, run: Run, pipeline: Pipeline, basis: Baseline, past: list[RoundResult]) -> RunEnd:
    quota, shortfall, used = pipeline.quota, None, max(each.used for each in past)
    if not quota.is_met(past) or not used:
        worst = max(count_steps(store, run), key=lambda step: step.rejected)
        blame = f' The step that rejected most is "{worst.name}", with {worst.rejected:,}: {worst.reason}'
        cause = "It went through its source" if quota.is_met(past) else quota.limit_reached(past)
        rows = f"{sum(each.accepted for each in past):,}" + (f" of {quota.rows:,}" if quota.rows else "")
        shortfall, used = (
            f"{cause} with {rows} rows.{blame * bool(worst.rejected)}",
            sum(each.attempts for each in past),
        )
    # Not 0 at the source's end, where rows may be added before the next run.
    next_row = (basis.first_row + used - 1) % max(1, quota.source_rows) + 1
    vectors = {name: step.digest for name, step in pipeline.flow.vectors.items()}
    shapes = {
        name: None if name in vectors else reduce(join, (each.shapes.get(name, "null") for each in past), shape)
        for name, shape in pipeline.columns.items()
    }
    return RunEnd(time.time(), len(past), next_row, shapes, vectors, shortfall)
