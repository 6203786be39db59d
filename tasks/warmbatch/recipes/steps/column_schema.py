"""The columns that rows have at one point of a recipe. Steps are checked against it, and add to it."""

import re
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from warmbatch.formats.table.columns import find_column, plain_name
from warmbatch.formats.table.templates import Expression, Template
from warmbatch.formats.table.values.json_types import Shape
from warmbatch.recipes.state.batches import Cells
from warmbatch.recipes.state.run_context import RUN, RunContext
from warmbatch_worker.errors import Refused

if TYPE_CHECKING:
    from warmbatch.recipes.steps.model_steps import EmbedStep

UNKNOWN = "null"  # The shape that joins with any other.


class Field(NamedTuple):
    """A column, or something within one."""

    path: tuple[str, ...]
    shape: Shape

    def of(self, cells: Cells) -> Any:
        return reduce(lambda value, name: value.get(name) if isinstance(value, dict) else None, self.path, cells)  # type: ignore[arg-type,return-value]


class ColumnSchema:
    def __init__(self, occasion: RunContext, source: dict[str, Shape] | None) -> None:
        """Until the source has been read, it is taken to have whatever is asked for, and `assumed` has that."""
        self._occasion, self._is_open = occasion, source is None
        self.assumed: set[str] = set()
        self.shapes = dict(source or {})
        self.vectors: dict[str, EmbedStep] = {}
        self.compared: set[str] = set()  # The columns that `dedupe` will look for in accepted rows.
        self.is_dated = False
        self.depth = 1  # The length of a row's path.
        self.groups: list[tuple[int, int]] = []  # For each step with samples: the depth and `most` before it.
        self.most = 1  # The rows that an attempt can have become, but for lists and users' steps,
        self.is_bounded = True  # which end this.
        self.widest = 1

    def add(self, name: str, shape: Shape) -> None:
        if taken := next((each for each in self.shapes if plain_name(each) == plain_name(name)), None):
            raise Refused(f"There is already a column {taken!r}, and no step overwrites one; choose another name.")
        self.shapes[name] = shape

    def fan_out(self, samples: int | None) -> None:
        """A step makes so many rows of one, or None if that is not known."""
        if samples and samples > 1:
            self.groups.append((self.depth, self.most))
        self.depth += 1
        self.most *= samples or 1
        self.widest = max(self.widest, self.most)
        self.is_bounded &= samples is not None

    def column(self, name: str, user: str) -> str:
        if self._is_open and plain_name(name) not in map(plain_name, self.shapes):
            self.assumed.add(name)
            return name
        try:
            return find_column(name, list(self.shapes), user, "neither the source nor an earlier step makes")
        except Refused:
            if holder := next((c for c, shape in self.shapes.items() if isinstance(shape, dict) and name in shape), ""):
                raise Refused(f"{user} names {name!r}, which is inside {holder!r}; write {holder}.{name}.") from None
            raise

    def field(self, text: str, user: str) -> Field:
        head, *inner = [text] if text in self.shapes else text.split(".")
        column = self._plain_column(head, user)
        shape = self.shapes.get(column, UNKNOWN)
        for name in inner:
            shape = _within(shape, column, name, user)
        return Field((column, *inner), shape)

    def scope(self, templates: Iterable[Template], user: str) -> Callable[[Cells], Cells]:
        """Gives a row's cells by the names that these use."""
        constants: Cells = {}
        columns: dict[str, str] = {}
        for template in templates:
            for name in template.names:
                if name == RUN and RUN not in map(plain_name, self.shapes):
                    constants[RUN], self.is_dated = self._occasion.cells(), True
                else:
                    columns[name] = self._plain_column(name, user)
            for name, inner in template.fields:
                if not hasattr(dict, inner):
                    _within(constants.get(name) or self.shapes.get(columns[name], UNKNOWN), name, inner, user)
        return lambda cells: {name: cells.get(column) for name, column in columns.items()} | constants

    def template(self, text: str, key: str) -> Callable[[Cells], str]:
        template = Template(text, f"`{key}`")
        single = next((name for name in re.findall(r"(?<!\{)\{(\w+)\}(?!\})", text) if name in self.shapes), None)
        if single and not template.names:
            raise Refused(f"`{key}` is Jinja, where {{{single}}} is plain text; write {{{{ {single} }}}}.")
        scope = self.scope([template], f"`{key}`")
        return lambda cells: template.render(scope(cells))

    def expression(self, text: str, key: str, is_condition: bool = False) -> Callable[[Cells], Any]:
        expression = Expression(text, f"`{key}`", is_condition)
        scope = self.scope([expression], f"`{key}`")
        return lambda cells: expression.value(scope(cells))

    def _plain_column(self, name: str, user: str) -> str:
        if (column := self.column(name, user)) in self.vectors:
            raise Refused(f"{user} names {name!r}, which is an embedding; only `dedupe` can read one.")
        return column


def _within(shape: Shape, holder: str, name: str, user: str) -> Shape:
    if not isinstance(shape, dict):
        return UNKNOWN
    if name not in shape:
        raise Refused(f"{user} names {holder}.{name}, and {holder} has only {', '.join(shape) or 'no fields'}.")
    return shape[name]
