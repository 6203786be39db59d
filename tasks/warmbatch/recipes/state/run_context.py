"""What templates and paths know of a run, as `run.date` and the like."""

from datetime import UTC, datetime, timedelta
from typing import Any, Self

from warmbatch.formats.table.templates import Template
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.record import Record

RUN = "run"


class RunContext(Record, frozen=True):
    date: str
    yesterday: str
    stamp: str  # In UTC, so that it also differs between the two runs in an hour that the clocks repeat.
    seed: int

    @classmethod
    def at(cls, moment: datetime, seed: int) -> Self:
        day = moment.date()
        return cls(str(day), str(day - timedelta(days=1)), f"{moment.astimezone(UTC):%Y%m%dT%H%MZ}", seed)

    def cells(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__struct_fields__}

    def path(self, text: str) -> str:
        template = Template(text, "A path")
        if set(template.names) - {RUN} or any(field not in self.cells() for _, field in template.fields):
            raise Refused(f"The path {text} may use only {', '.join(f'{RUN}.{name}' for name in self.cells())}.")
        try:
            return template.render({RUN: self.cells()})
        except BadRequest as error:
            raise Refused(str(error)) from None


def is_dated(path: str) -> bool:
    return bool(Template(path, "A path").names)
