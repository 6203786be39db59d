"""What a run takes over from the recipe's earlier runs: rows not to repeat, and where to begin in the source."""

from warmbatch.recipes.definition.pipeline import recipe_of
from warmbatch.recipes.state.lookup import find_runs, published_ids
from warmbatch.recipes.state.records import Baseline, Run, RunEnd
from warmbatch.storage import records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError


def fix_baseline(store: Store, run: Run) -> Baseline:
    """Return the run's baseline. The first call stores it, and it never changes after that."""
    if baseline := records.read(store, run.keys.baseline, Baseline):
        return baseline
    return records.create_if_absent(store, run.keys.baseline, _current_baseline(store, run))


def is_overtaken(store: Store, run: Run) -> bool:
    """Return whether the run is unfinished and others have been published since it began, whose rows it may repeat."""
    baseline = records.read(store, run.keys.baseline, Baseline)
    if baseline is None or records.exists(store, run.keys.published):
        return False
    current = _current_baseline(store, run)
    return current.first_row != baseline.first_row or not set(current.earlier_runs) <= set(baseline.earlier_runs)


def check_not_overtaken(store: Store, run: Run) -> None:
    if is_overtaken(store, run):
        raise WarmbatchError(
            f"Another run of {run.name} was published while run {run.id} was unfinished, so it could repeat rows; the "
            "same command starts it afresh."
        )


def _current_baseline(store: Store, run: Run) -> Baseline:
    recipe = recipe_of(run)
    if not run.options.continues and not recipe.reads_earlier_runs:
        return Baseline()
    earlier = [run_id for run_id in published_ids(store, run.name) if run_id != run.id]
    return Baseline(
        earlier_runs=earlier if recipe.reads_earlier_runs else [],
        first_row=_row_to_continue_at(store, run, earlier) if run.options.continues and recipe.rows else 0,
    )


def _row_to_continue_at(store: Store, run: Run, earlier: list[str]) -> int:
    for other in find_runs(store, earlier):
        if other.options.continues and other.source == run.source:
            end = records.read(store, other.keys.end, RunEnd)
            return end.next_row if end else 0
    return 0
