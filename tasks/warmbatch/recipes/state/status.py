"""How far a run has got, read from the store alone: what `recipe status --json` prints."""

from typing import Literal, NamedTuple

from msgspec import Struct

from warmbatch.recipes.state.lookup import failure_log, is_queued, round_results
from warmbatch.recipes.state.records import PublishedDataset, Run, RunEnd, StepResult
from warmbatch.recipes.state.step_jobs import jobs_of, models_of
from warmbatch.storage import records
from warmbatch.storage.store.base import Store

RunState = Literal["in_progress", "completed", "short", "failed", "cancelled"]


class StepCount(Struct):
    name: str
    rows: int = 0  # How many rows the step left.
    rejected: int = 0  # The samples that `best` passed over do not count.
    reason: str | None = None  # Why the first row was rejected.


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
    job: str | None  # The run's latest job, until the run is published.
    dataset: str | None
    created_at: float
    ended_at: float | None
    notes: list[str]
    waiting_for: str | None = None  # The store alone cannot tell, so a client fills it in.

    @property
    def is_final(self) -> bool:
        return self.state != "in_progress"


class RunStateInfo(NamedTuple):
    state: RunState
    error: str | None = None
    ended_at: float | None = None


def count_steps(store: Store, run: Run) -> list[StepCount]:
    """Add up each step's results over all rounds, the unfinished one included."""
    steps = [StepCount(name) for name in run.steps]
    round_number = 0
    while True:
        for number, step in enumerate(steps):
            result = records.read(store, run.keys.round(round_number).step_result(number), StepResult)
            if result is None:
                return steps
            step.rows += sum(result.batch_sizes)
            step.rejected += result.rejected_count
            step.reason = step.reason or result.first_reason or None
        round_number += 1


def read_run_state(store: Store, run: Run) -> RunStateInfo:
    queued = is_queued(store, run)  # The marker is read first, since it is removed last.
    if records.exists(store, run.keys.published):
        end = records.require(store, run.keys.end, RunEnd)
        return RunStateInfo(end.state, end.shortfall, end.ended_at)
    if not queued and (failure := failure_log(store, run).tail().last):
        return RunStateInfo(failure.state, failure.error, failure.at)
    return RunStateInfo("in_progress")


def read_run_status(store: Store, run: Run) -> RunStatus:
    state, error, ended_at = read_run_state(store, run)
    rounds = list(round_results(store, run.id))
    published = records.read(store, run.keys.published, PublishedDataset)
    return RunStatus(
        run=run.id,
        recipe=run.name,
        state=state,
        error=error,
        seed=run.context.seed,
        date=run.context.date,
        wanted=run.values.get("rows"),
        accepted=sum(result.accepted for result in rounds),
        attempts=sum(result.attempts for result in rounds),
        rounds=len(rounds),
        tokens=sum(result.tokens for result in rounds),
        steps=count_steps(store, run),
        models=[
            ModelUsed(
                name=model.name, version=model.pin.model_version, dtype=model.pin.dtype, variant=model.pin.variant
            )
            for model in models_of(store, run)
        ],
        job=None if published else min((job.id for job in jobs_of(store, run)), default=None),
        dataset=published.address if published else None,
        created_at=run.created_at,
        ended_at=ended_at,
        notes=run.notes,
    )
