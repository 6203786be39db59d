"""What templates and paths know of a run, as `run.date` and the like."""

from datetime import UTC, datetime, timedelta
from typing import Any, Self

from msgspec.structs import asdict

from warmbatch.formats.table.templates import Template
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.record import Record

RUN = "run"  # The name under which templates see the context.


class RunContext(Record, frozen=True):
    date: str
    yesterday: str
    stamp: str  # It is in UTC, so that it also differs between the two runs in an hour that the clocks repeat.
    seed: int

    @classmethod
    def at(cls, moment: datetime, seed: int) -> Self:
        day = moment.date()
        stamp = f"{moment.astimezone(UTC):%Y%m%dT%H%MZ}"
        return cls(date=str(day), yesterday=str(day - timedelta(days=1)), stamp=stamp, seed=seed)

    def variables(self) -> dict[str, Any]:
        return asdict(self)

    def path(self, text: str) -> str:
        """Return the path with `{{ run.date }}` and the like filled in."""
        template = Template(text, "A path")
        variables = self.variables()
        if set(template.names) - {RUN} or any(field not in variables for _, field in template.fields):
            raise Refused(f"The path {text} may use only {', '.join(f'{RUN}.{name}' for name in variables)}.")
        try:
            return template.render({RUN: variables})
        except BadRequest as error:
            raise Refused(str(error)) from None


def is_dated(path: str) -> bool:
    """Return whether the path differs from run to run. Refuse one that is not a valid template."""
    return bool(Template(path, "A path").names)
