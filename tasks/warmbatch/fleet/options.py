"""The options of a submission, checked once for the command line, the client and the Celery task."""

import difflib
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from warmbatch.jobs.sharding import SHARD_ROWS
from warmbatch_worker.errors import Refused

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


_Duration = Annotated[float, BeforeValidator(seconds), Field(gt=0, le=_CENTURY)]
_Count = Annotated[int, Field(gt=0, lt=2**63)]
_Text = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
_Priority = Annotated[int, Field(ge=-1000, le=1000)]
_LabelName = Annotated[str, StringConstraints(min_length=1, max_length=64, pattern="^[^=]+$")]
_LabelValue = Annotated[str, StringConstraints(max_length=512)]


class _Options(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


class SubmitOptions(_Options):
    model: _Text | None = None
    revision: _Text | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    output: _Text | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    max_tokens: _Count | None = None
    max_failed: Annotated[float, Field(ge=0, le=1)] | None = None
    shard_rows: _Count = SHARD_ROWS
    priority: _Priority = 0
    labels: Annotated[dict[_LabelName, _LabelValue], Field(max_length=16)] = {}
    deadline: _Duration | None = None
    retention: _Duration | None = None
    idempotency_key: _Text | None = None


class RetryOptions(_Options):
    cut_off: bool = False
    max_tokens: _Count | None = None
    output: _Text | None = None
    priority: _Priority | None = None
    deadline: _Duration | None = None


Options = TypeVar("Options", bound=_Options)


def check_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """None stands for the default."""
    try:
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name, kind.model_fields, n=1)
        raise Refused(f"There is no option {name!r}; " + (f"did you mean {near[0]!r}?" if near else "remove it."))
    rule = problem["msg"].removeprefix("Value error, ").partition(" after validation")[0]
    raise Refused(f"The option {name} is not valid: {rule[0].lower()}{rule[1:]}; it is {problem['input']!r:.80}.")
