"""The options that only a fleet has: those of a submitted job, of a retry, and of a submitted recipe."""

import datetime
import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from warmbatch.jobs.options import Count, JobOptions, Options, Text
from warmbatch.recipes.options import RecipeOptions
from warmbatch.storage.keys import DEFAULT_TEAM
from warmbatch_worker.config.settings import DtypeName
from warmbatch_worker.options import Option

STYLE_HEADER = "x-warmbatch-option-style"  # With it, a client tells the API how its user spells options.
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_CENTURY = 100 * 365 * 86400


def seconds(duration: Any) -> Any:
    """Return the seconds of a `timedelta` or of a text such as 15m. Return any other value as it is."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, str):
        return duration
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smhd]?)", duration.strip())):
        raise ValueError("should be seconds, or a time such as 90s, 15m, 2h or 7d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _none_for_auto(dtype: str) -> str | None:
    return None if dtype == "auto" else dtype


if TYPE_CHECKING:
    Duration = float | Any  # It reads as a float, and may be given as a text or a `timedelta` too.
else:
    Duration = Annotated[float, BeforeValidator(seconds), Field(gt=0, le=_CENTURY)]
TeamName = Annotated[str, StringConstraints(pattern="^[a-z0-9][a-z0-9_-]{0,62}$")]
_LabelName = Annotated[str, StringConstraints(min_length=1, max_length=64, pattern="^[^=]+$")]
_LabelValue = Annotated[str, StringConstraints(max_length=512)]
_Rank = Annotated[int, Field(ge=-1000, le=1000)]

# Several of the classes below have these, and schedules do too.
Priority = Annotated[_Rank, Option("From -1000 to 1000. A higher one runs first.", metavar="N")]
Labels = Annotated[
    dict[_LabelName, _LabelValue],
    Field(max_length=16),
    Option("Labels to find the job by.", metavar="NAME=VALUE", cli_name="label"),
]
RunRetention = Annotated[
    Duration | None, Option("Delete a run this long after it ends, such as 90d.", metavar="TIME", as_text=True)
]
_Deadline = Annotated[
    Duration | None, Option("Expire the job after this long, such as 90m or 8h.", metavar="TIME", as_text=True)
]
_Output = Annotated[
    Text | None,
    Option(
        "An s3:// address, which the fleet writes. With --wait, the command line also takes a path.",
        metavar="FILE",
        flags=("-o", "--output", "--output-file"),
    ),
]


class SubmitOptions(JobOptions):
    """The options of a job on the fleet. Those that `StoredOptions` names are stored with the job."""

    help_panel: ClassVar[str] = "Fleet"

    output: _Output = None
    revision: Annotated[
        Text | None, Option("Use only workers with this revision or commit.", metavar="REF", changes_answers=True)
    ] = None
    dtype: Annotated[
        Annotated[DtypeName, AfterValidator(_none_for_auto)] | None,
        Option("Use only workers with this dtype. The default, auto, takes the first worker's.", changes_answers=True),
    ] = None
    priority: Priority = 0
    labels: Labels = Field(default_factory=dict)
    deadline: _Deadline = None
    retention: Annotated[
        Duration | None, Option("Delete the job this long after it ends, such as 7d.", metavar="TIME", as_text=True)
    ] = None
    idempotency_key: Annotated[
        Text | None, Option("Submitting again with this key gives the same job.", metavar="KEY")
    ] = None
    team: Annotated[TeamName, Option("The team that sees the job through the API.", metavar="NAME")] = DEFAULT_TEAM


class RetryOptions(Options):
    """The options of a retry. Where one is left out, the retry keeps the job's own."""

    cut_off: Annotated[
        bool, Option("Retry the rows that were cut off, instead of those that failed. It needs a larger token limit.")
    ] = False
    max_tokens: Annotated[
        Count | None,
        Option("Replaces every row's token limit, as far as the context allows.", metavar="N", changes_answers=True),
    ] = None
    output: _Output = None
    priority: Annotated[_Rank | None, Option("From -1000 to 1000. The default is the job's own.", metavar="N")] = None
    deadline: _Deadline = None


class RecipeSubmitOptions(RecipeOptions):
    """The options of a recipe's run on the fleet."""

    output: Annotated[
        Text | None,
        Option(
            "The dataset's folder: s3://…, or a path with --wait. It is in the store by default.",
            metavar="DIR",
            flags=("-o", "--output"),
        ),
    ] = None
    priority: Priority = 0
    labels: Labels = Field(default_factory=dict)
    retention: RunRetention = None


def _as_day(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError("should be such as 2026-01-31") from None


_Day = Annotated[str, AfterValidator(_as_day)]


class UsageOptions(Options):
    team: Annotated[TeamName | None, Option("Show only this team. The default is all teams.", metavar="NAME")] = None
    label: Annotated[
        Text | None, Option("Give a line for each value of this label.", metavar="NAME", variable=False)
    ] = None
    since: Annotated[_Day | None, Option("The first day, in UTC.", metavar="DAY")] = None
    until: Annotated[_Day | None, Option("The last day, in UTC.", metavar="DAY")] = None
