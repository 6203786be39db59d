"""Takes a run as far as it goes without a model. It keeps nothing, so anyone may call it at any time, and again."""

import time
from functools import reduce

from warmbatch.errors import CorruptRecord
from warmbatch.formats.table.values.json_types import common_type
from warmbatch.recipes.definition.pipeline import Pipeline
from warmbatch.recipes.definition.quota import Quota, total_accepted, total_attempts
from warmbatch.recipes.runs.baseline import check_not_overtaken, fix_baseline
from warmbatch.recipes.runs.rounds import RoundRunner, Watcher
from warmbatch.recipes.state.lookup import round_results
from warmbatch.recipes.state.records import Baseline, ColumnTypes, RoundPlan, RoundResult, Run, RunEnd
from warmbatch.recipes.state.status import count_steps
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.storage import records
from warmbatch.storage.store.base import Store


def advance(store: Store, run: Run, pipeline: Pipeline, watch: Watcher = lambda *_: None) -> RunEnd:
    """Do rounds until the run has its rows or has reached a limit. Raise `WaitingForJob` for each job in turn."""
    check_not_overtaken(store, run)
    if end := records.read(store, run.keys.end, RunEnd):
        return end
    baseline = fix_baseline(store, run)
    past = list(round_results(store, run.id))
    quota = pipeline.quota
    while not quota.is_met(past) and not quota.limit_reached(past):
        round_keys = run.keys.round(len(past))
        plan = RoundPlan(first_attempt=total_attempts(past), attempts=quota.next_size(past))
        plan = records.create_if_absent(store, round_keys.plan, plan)
        missing_rows = None if quota.rows is None else quota.rows - total_accepted(past)
        runner = RoundRunner(store=store, run=run, pipeline=pipeline, baseline=baseline, number=len(past), watch=watch)
        try:
            past.append(runner.finish(plan, missing_rows))
        except CorruptRecord:
            # A batch is also missing if another process has finished the round and cleared its work away.
            result = records.read(store, round_keys.result, RoundResult)
            if result is None:
                raise
            past.append(result)
        store.delete_all(round_keys.work)
    return records.create_if_absent(store, run.keys.end, _end(store, run, pipeline, baseline, past))


def _end(store: Store, run: Run, pipeline: Pipeline, baseline: Baseline, past: list[RoundResult]) -> RunEnd:
    quota = pipeline.quota
    used_attempts = max(result.used_attempts for result in past)
    shortfall = None
    if not quota.is_met(past) or not used_attempts:
        shortfall = _describe_shortfall(store, run, quota, past)
        used_attempts = total_attempts(past)
    return RunEnd(
        ended_at=time.time(),
        rounds=len(past),
        # At the source's end this does not wrap to 0, since rows may be added before the next run.
        next_row=(baseline.first_row + used_attempts - 1) % max(1, quota.source_rows) + 1,
        column_types=_final_column_types(pipeline, past),
        vector_digests=pipeline.columns.vector_digests,
        shortfall=shortfall,
    )


def _describe_shortfall(store: Store, run: Run, quota: Quota, past: list[RoundResult]) -> str:
    cause = "It went through its source" if quota.is_met(past) else quota.limit_reached(past)
    wanted = f" of {quota.rows:,}" if quota.rows else ""
    text = f"{cause} with {total_accepted(past):,}{wanted} rows."
    worst = max(count_steps(store, run), key=lambda step: step.rejected)
    if worst.rejected:
        text += f' The step that rejected most is "{worst.name}", with {worst.rejected:,}: {worst.reason}'
    return text


def _final_column_types(pipeline: Pipeline, past: list[RoundResult]) -> ColumnTypes:
    """Return the dataset's column types, widened to fit the rows that were accepted."""
    types: ColumnTypes = {}
    for name, declared in pipeline.dataset_columns.items():
        if name in pipeline.columns.vector_digests:
            types[name] = None
        else:
            types[name] = reduce(common_type, (result.column_types.get(name, UNKNOWN) for result in past), declared)
    return types
