"""The options of a schedule, for `schedule add` and for a file of declared schedules."""

from typing import Annotated

from pydantic import AfterValidator, Field

from warmbatch.fleet.options import Labels, Priority, RunRetention
from warmbatch.fleet.schedules.cron import check_cron, check_timezone
from warmbatch.fleet.schedules.records import Overlap
from warmbatch.jobs.options import Options, Seed, Text
from warmbatch.recipes.state.names import Name
from warmbatch_worker.options import Option


class ScheduleOptions(Options):
    name: Annotated[Name, Option("The schedule's name.", metavar="NAME", is_argument=True)]
    cron: Annotated[
        str,
        AfterValidator(check_cron),
        Option("When: minute, hour, day, month and weekday, as in '30 2 * * *'.", metavar="FIELDS"),
    ]
    timezone: Annotated[
        str,
        AfterValidator(check_timezone),
        Option("The zone of those times and of {{ run.date }}, such as Europe/Berlin.", metavar="ZONE"),
    ] = "UTC"
    output: Annotated[
        Text | None,
        Option(
            "Each run's output, such as s3://bucket/{{ run.date }}/. By default it stays in the store.",
            metavar="ADDRESS",
            flags=("-o", "--output"),
        ),
    ] = None
    overlap: Annotated[Overlap, Option("What happens if a run is due before the last one has ended.")] = "skip"
    catch_up: Annotated[
        int, Field(ge=0, le=100), Option("Of the runs missed in an outage, make the last N.", metavar="N")
    ] = 1
    seed: Annotated[
        Seed | None, Option("Each run's seed comes from this and the due time.", metavar="N", changes_answers=True)
    ] = None
    priority: Priority = 0
    labels: Labels = Field(default_factory=dict)
    retention: RunRetention = None


# A scheduled job takes all the options of a submitted one but these.
DECIDED_BY_SCHEDULE = ("seed", "output", "priority", "labels", "retention", "idempotency_key")
