"""The fleet and the team at a glance."""

from fastapi import APIRouter
from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import Response

from warmbatch.api.context import Calling
from warmbatch.api.errors import not_found
from warmbatch.api.replies import reply, replying
from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.registry import WorkerInfo, read_workers
from warmbatch.jobs.usage import Usage, total_usage
from warmbatch.recipes.state.lookup import latest_dataset, newest_runs
from warmbatch.recipes.state.status import RunStatus, read_status
from warmbatch.schedules.status import ScheduleStatus, schedule_statuses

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
    queued_rows: int
    usage: Usage  # Of all its jobs that have ended or were deleted.


@router.get("/fleet", responses=replying(Fleet))
def retrieve_fleet(caller: Calling) -> Response:
    """Teams other than the default one see only the served models' workers, and not why they failed."""
    models = set(caller.service.models.values())
    with caller.connection.submitting() as (_, board):
        workers = read_workers(board.redis, board.fleet, now := board.now())
        if caller.team.is_default:
            models.update(model.decode() for model in board.redis.smembers(redis_keys.backlogs(board.fleet)))
        else:
            workers = [replace(worker, last_failure=None) for worker in workers if worker.model in models]
        backlog = {model: board.redis.llen(redis_keys.backlog(model)) for model in sorted(models)}
        return reply(Fleet(now, caller.team.name, board.has_controller(now), backlog, workers))


@router.get("/datasets", responses=replying(Datasets))
def list_datasets(caller: Calling) -> Response:
    """Schedules and recipes, which belong to the default team."""
    if not caller.team.is_default:
        return reply(Datasets([], []))
    store = caller.store
    return reply(Datasets(schedule_statuses(store), [read_status(store, run) for run in newest_runs(store)]))


@router.get("/datasets/{recipe}", responses=replying(str))
def retrieve_dataset(caller: Calling, recipe: str) -> Response:
    """The address of the recipe's newest complete dataset."""
    if not (address := caller.team.is_default and latest_dataset(caller.store, recipe)):
        raise not_found("complete dataset of", recipe)
    return reply(address)


@router.get("/team", responses=replying(Account))
def retrieve_team(caller: Calling) -> Response:
    team = caller.team
    limits = team.max_priority, team.max_queued_rows, caller.service.max_file_bytes
    return reply(Account(team.name, *limits, caller.queued_rows(), total_usage(caller.store, team.name)))
