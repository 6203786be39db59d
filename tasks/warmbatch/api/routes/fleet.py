"""The routes that describe the fleet, the datasets and the team."""

import datetime

from fastapi import APIRouter
from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import Response

from warmbatch.api.context import Context
from warmbatch.api.errors import not_found
from warmbatch.api.replies import reply, replying
from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.registry import WorkerInfo, read_workers
from warmbatch.fleet.schedules.status import ScheduleStatus, schedule_statuses
from warmbatch.jobs.usage import Usage, UsageLine, total_usage, usage_report
from warmbatch.recipes.state.lookup import latest_dataset, newest_runs
from warmbatch.recipes.state.status import RunStatus, read_run_status

router = APIRouter(tags=["Beyond OpenAI"])


class Fleet(Struct):
    now: float
    team: str
    has_controller: bool
    backlog: dict[str, int]  # Each model's unfinished shards, of all teams.
    workers: list[WorkerInfo]


class Datasets(Struct):
    schedules: list[ScheduleStatus]
    recipes: list[RunStatus]  # The newest run of each.


class Account(Struct):
    name: str
    max_priority: int
    max_queued_rows: int
    max_file_bytes: int
    max_stored_bytes: int
    max_requests_per_minute: int
    queued_rows: int
    stored_bytes: int
    usage: Usage  # This is the sum over all its jobs that have ended or were deleted.


@router.get("/fleet", responses=replying(Fleet))
def retrieve_fleet(context: Context) -> Response:
    """Teams other than the default one see only the served models' workers, and not why they failed."""
    models = set(context.service.models.values())
    with context.connection.submitting() as (_, cache):
        now = cache.now()
        workers = read_workers(cache.redis, cache.fleet, now)
        if context.team.is_default:
            models.update(model.decode() for model in cache.redis.smembers(redis_keys.backlogs(cache.fleet)))
        else:
            workers = [replace(worker, last_failure=None) for worker in workers if worker.model in models]
        backlog = {model: cache.redis.llen(redis_keys.backlog(model)) for model in sorted(models)}
        return reply(
            Fleet(
                now=now,
                team=context.team.name,
                has_controller=cache.has_controller(now),
                backlog=backlog,
                workers=workers,
            )
        )


@router.get("/datasets", responses=replying(Datasets))
def list_datasets(context: Context) -> Response:
    """List the schedules and the recipes, which belong to the default team."""
    if not context.team.is_default:
        return reply(Datasets([], []))
    store = context.store
    return reply(Datasets(schedule_statuses(store), [read_run_status(store, run) for run in newest_runs(store)]))


@router.get("/datasets/{recipe}", responses=replying(str))
def retrieve_dataset(context: Context, recipe: str) -> Response:
    """Return the address of the recipe's newest complete dataset."""
    if not (address := context.team.is_default and latest_dataset(context.store, recipe)):
        raise not_found("complete dataset of", recipe)
    return reply(address)


@router.get("/team", responses=replying(Account))
def retrieve_team(context: Context) -> Response:
    team = context.team
    account = Account(
        name=team.name,
        max_priority=team.max_priority,
        max_queued_rows=team.max_queued_rows,
        max_file_bytes=context.service.max_file_bytes,
        max_stored_bytes=team.max_stored_bytes,
        max_requests_per_minute=team.max_requests_per_minute,
        queued_rows=context.queued_rows(),
        stored_bytes=context.storage.stored_bytes(),
        usage=total_usage(context.store, team.name),
    )
    return reply(account)


@router.get("/usage", responses=replying(list[UsageLine]))
def retrieve_usage(
    context: Context,
    label: str | None = None,
    since: datetime.date = datetime.date.min,
    until: datetime.date = datetime.date.max,
) -> Response:
    """Return the team's usage on each day, and with `label` for each value of that label."""
    team = context.team.name
    return reply(usage_report(context.store, team, label=label, since=since.isoformat(), until=until.isoformat()))
