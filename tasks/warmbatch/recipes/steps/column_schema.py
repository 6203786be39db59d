"""The columns that rows have at one point of a recipe. Steps are checked against them, and add to them."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from warmbatch.formats.table.columns import find_column, plain_name
from warmbatch.formats.table.templates import Expression, Template
from warmbatch.formats.table.values.json_types import JsonType
from warmbatch.recipes.state.batches import Cells
from warmbatch.recipes.state.records import ColumnTypes
from warmbatch.recipes.state.run_context import RUN, RunContext
from warmbatch_worker.errors import Refused

UNKNOWN = "null"  # The type that joins with any other.

_SINGLE_BRACES = re.compile(r"(?<!\{)\{(\w+)\}(?!\})")


class ColumnField(NamedTuple):
    """A column, or a field within one."""

    path: tuple[str, ...]
    type: JsonType

    @property
    def column(self) -> str:
        return self.path[0]

    def value_in(self, cells: Cells) -> Any:
        value: Any = cells
        for name in self.path:
            value = value.get(name) if isinstance(value, dict) else None
        return value


class ColumnSchema:
    """In its methods, `subject` is what an error message calls the key that names a column."""

    def __init__(self, context: RunContext, source: ColumnTypes | None) -> None:
        """`source` is None until the source has been read. It is then assumed to have any column that is named."""
        self._context = context
        self._is_source_unread = source is None
        self.types = dict(source or {})
        self.assumed: set[str] = set()
        self.vector_digests: dict[str, str] = {}  # For each embedding column, a digest of how it is made.
        self.compared: set[str] = set()  # The columns that `dedupe` will look for in accepted rows.
        self.images: set[str] = set()  # The columns that some step shows to a model as images.
        self.is_dated = False  # Some template uses `run`.

    def add(self, name: str, column_type: JsonType) -> None:
        if taken := next((each for each in self.types if plain_name(each) == plain_name(name)), None):
            raise Refused(f"There is already a column {taken!r}, and no step overwrites one; choose another name.")
        self.types[name] = column_type

    def add_vector(self, name: str, digest: str) -> None:
        self.add(name, None)
        self.vector_digests[name] = digest

    def column(self, name: str, subject: str) -> str:
        """Return the exact name of the column that the user means."""
        if self._is_source_unread and plain_name(name) not in map(plain_name, self.types):
            self.assumed.add(name)
            return name
        try:
            return find_column(name, list(self.types), subject, "neither the source nor an earlier step makes")
        except Refused:
            for outer, column_type in self.types.items():
                if outer and isinstance(column_type, dict) and name in column_type:
                    message = f"{subject} names {name!r}, which is inside {outer!r}; write {outer}.{name}."
                    raise Refused(message) from None
            raise

    def field(self, text: str, subject: str) -> ColumnField:
        """Return the field that `column` or `column.field` names."""
        head, *inner = [text] if text in self.types else text.split(".")
        column = self._readable_column(head, subject)
        field_type = self.types.get(column, UNKNOWN)
        for name in inner:
            field_type = _type_within(field_type, column, name, subject)
        return ColumnField((column, *inner), field_type)

    def variables(self, templates: Iterable[Template], subject: str) -> Callable[[Cells], Cells]:
        """Check the names that the templates use, and return a function that gives their values for a row."""
        constants: Cells = {}
        columns: dict[str, str] = {}
        for template in templates:
            for name in template.names:
                if name == RUN and RUN not in map(plain_name, self.types):
                    constants[RUN] = self._context.variables()
                    self.is_dated = True
                else:
                    columns[name] = self._readable_column(name, subject)
            for name, inner in template.fields:
                if not hasattr(dict, inner):  # A method such as `items` is no field.
                    _type_within(constants.get(name) or self.types.get(columns[name], UNKNOWN), name, inner, subject)
        return lambda cells: {name: cells.get(column) for name, column in columns.items()} | constants

    def image_cells(self, names: list[str]) -> Callable[[Cells], Cells]:
        """Check the columns that a step's `image` names, and return a function that gives their cells for a row."""
        columns = {name: self._readable_column(name, "`image`") for name in names}
        self.images.update(columns.values())
        return lambda cells: {name: cells.get(column) for name, column in columns.items()}

    def template(self, text: str, key: str) -> Callable[[Cells], str]:
        """Check the template that a key has, and return a function that renders it for a row."""
        template = Template(text, f"`{key}`")
        single = next((name for name in _SINGLE_BRACES.findall(text) if name in self.types), None)
        if single and not template.names:
            raise Refused(f"`{key}` is Jinja, where {{{single}}} is plain text; write {{{{ {single} }}}}.")
        variables = self.variables([template], f"`{key}`")
        return lambda cells: template.render(variables(cells))

    def expression(self, text: str, key: str, *, is_condition: bool = False) -> Callable[[Cells], Any]:
        """Check the expression that a key has, and return a function that evaluates it for a row."""
        expression = Expression(text, f"`{key}`", is_condition)
        variables = self.variables([expression], f"`{key}`")
        return lambda cells: expression.value(variables(cells))

    def _readable_column(self, name: str, subject: str) -> str:
        column = self.column(name, subject)
        if column in self.vector_digests:
            raise Refused(f"{subject} names {name!r}, which is an embedding; only `dedupe` can read one.")
        return column


def _type_within(outer_type: JsonType, outer: str, name: str, subject: str) -> JsonType:
    if not isinstance(outer_type, dict):
        return UNKNOWN
    if name not in outer_type:
        raise Refused(f"{subject} names {outer}.{name}, and {outer} has only {', '.join(outer_type) or 'no fields'}.")
    return outer_type[name]
