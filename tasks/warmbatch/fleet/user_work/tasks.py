"""The tasks that the leader posts in Redis. Each may be done again, or twice at once."""

from typing import Any

import msgspec

from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.user_work.recipe_run import AdvanceRun
from warmbatch.fleet.user_work.validation import ValidateInput
from warmbatch_worker.record import Record

Task = ValidateInput | AdvanceRun

_BOARD_SECONDS = 600


class TaskBoard(Record, frozen=True):
    """The tasks that are wanted, the most urgent first. One that leaves the board is stopped."""

    tasks: list[Task]
    at: float  # It knows nothing of the tasks that have ended since this time.


def post_board(cache: StateCache, board: TaskBoard) -> None:
    cache.redis.set(redis_keys.tasks(cache.fleet), msgspec.json.encode(board), ex=_BOARD_SECONDS)


def read_board(cache: StateCache) -> TaskBoard | None:
    data: Any = cache.redis.get(redis_keys.tasks(cache.fleet))
    return msgspec.json.decode(data, type=TaskBoard) if data else None
