"""How far a run has got, read from the store alone: what `recipe status --json` prints."""

from itertools import count
from typing import Literal

from msgspec import Struct

from warmbatch.recipes.state.records import PublishedDataset, Run, RunEnd, StepResult, failure_log, round_results
from warmbatch.recipes.state.step_jobs import jobs_of, models_of
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store

RunState = Literal["in_progress", "completed", "short", "failed", "cancelled"]


class StepCount(Struct):
    name: str
    rows: int = 0  # After it.
    rejected: int = 0  # Not counting the samples that `best` passed over.
    reason: str | None = None  # Of the first.


class ModelUsed(Struct, frozen=True):
    name: str
    version: str
    dtype: str
    variant: str


class RunStatus(Struct, frozen=True):
    run: str
    recipe: str
    state: RunState
    error: str | None
    seed: int
    date: str
    wanted: int | None
    accepted: int
    attempts: int
    rounds: int
    tokens: int
    steps: list[StepCount]
    models: list[ModelUsed]
    job: str | None  # The latest, while the run is not over.
    dataset: str | None
    created_at: float
    ended_at: float | None
    notes: list[str]

    @property
    def is_final(self) -> bool:
        return self.state != "in_progress"


def count_steps(store: Store, run: Run) -> list[StepCount]:
    steps = [StepCount(name) for name in run.steps]
    for number in count():
        for at, step in enumerate(steps):
            if (stage := records.read(store, run.keys.round(number).stage(at), StepResult)) is None:
                return steps
            step.rows += sum(stage.sizes)
            step.rejected += stage.faults
            step.reason = step.reason or stage.reason or None
    raise AssertionError


def standing(store: Store, run: Run) -> tuple[RunState, str | None, float | None]:
    """Its state, what went wrong, and when it ended. The mark is read first, since it is removed last."""
    is_active = records.exists(store, keys.active_run(run.name, run.id))
    if records.exists(store, run.keys.published):
        end = records.require(store, run.keys.end, RunEnd)
        return "short" if end.shortfall else "completed", end.shortfall, end.ended_at
    if not is_active and (failure := failure_log(store, run).tail().last):
        return failure.state, failure.error, failure.at
    return "in_progress", None, None


def read_status(store: Store, run: Run) -> RunStatus:
    (state, error, ended_at), past = standing(store, run), list(round_results(store, run.id))
    published = records.read(store, run.keys.published, PublishedDataset)
    return RunStatus(
        run=run.id,
        recipe=run.name,
        state=state,
        error=error,
        seed=run.occasion.seed,
        date=run.occasion.date,
        wanted=run.recipe.rows,
        accepted=sum(each.accepted for each in past),
        attempts=sum(each.attempts for each in past),
        rounds=len(past),
        tokens=sum(each.tokens for each in past),
        steps=count_steps(store, run),
        models=[ModelUsed(m.name, m.pin.model_version, m.pin.dtype, m.pin.variant) for m in models_of(store, run)],
        job=None if published else min((job.id for job in jobs_of(store, run)), default=None),
        dataset=published.address if published else None,
        created_at=run.created_at,
        ended_at=ended_at,
        notes=run.notes,
    )
