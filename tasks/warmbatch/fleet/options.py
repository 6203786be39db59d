"""The options of a submission, beyond those of its input."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from warmbatch.jobs.options import Count, InputOptions, Options, Text
from warmbatch.jobs.shards import SHARD_ROWS
from warmbatch.storage.keys import DEFAULT_TEAM

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_CENTURY = 100 * 365 * 86400


def seconds(duration: Any) -> Any:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, str):
        return duration
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", duration.strip())):
        raise ValueError("should be seconds, or a time such as 90s, 15m, 2h or 7d")
    return float(match[1]) * _UNITS[match[2]]


Duration = Annotated[float, BeforeValidator(seconds), Field(gt=0, le=_CENTURY)]
Priority = Annotated[int, Field(ge=-1000, le=1000)]
_LabelName = Annotated[str, StringConstraints(min_length=1, max_length=64, pattern="^[^=]+$")]
_LabelValue = Annotated[str, StringConstraints(max_length=512)]
Labels = Annotated[dict[_LabelName, _LabelValue], Field(max_length=16, default_factory=dict)]
TeamName = Annotated[str, StringConstraints(pattern="^[a-z0-9][a-z0-9_-]{0,62}$")]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class SubmitOptions(InputOptions):
    model: Text | None = None
    revision: Text | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    output: Text | None = None
    seed: Seed = 0
    max_failed: Annotated[float, Field(ge=0, le=1)] | None = None
    shard_rows: Count = SHARD_ROWS
    priority: Priority = 0
    labels: Labels
    deadline: Duration | None = None
    retention: Duration | None = None
    idempotency_key: Text | None = None
    team: TeamName = DEFAULT_TEAM


class RetryOptions(Options):
    cut_off: bool = False
    max_tokens: Count | None = None
    output: Text | None = None
    priority: Priority | None = None
    deadline: Duration | None = None


class RunOptions(Options):
    """Of a recipe's run."""

    seed: Seed | None = None
    output: Text | None = None
    priority: Priority = 0
    labels: Labels
    retention: Duration | None = None
