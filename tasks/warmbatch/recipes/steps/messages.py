"""Conversations: the messages that a recipe lists, and `output.messages`, which runs as the last step."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from warmbatch.formats.table.requests import conversation_in
from warmbatch.jobs.options import Options, Text
from warmbatch.recipes.state.batches import Cells, RecipeRow
from warmbatch.recipes.steps.base import BuildContext, RecipeStep, StepOutput
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.recipes.steps.fields import Jinja, short_for
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import BadRequest

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant")


class Turn(Options):
    """An item of a conversation: a message under its role, or a column that holds several."""

    system: Jinja | None = None
    user: Jinja | None = None
    assistant: Jinja | None = None
    column: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("should each have exactly one of system, user, assistant and column")
        return self


def _as_turns(given: Any) -> Any:
    """Let a column's name, or a mapping of roles, stand for a list."""
    if isinstance(given, dict) and given.keys() <= set(_ROLES):
        return [{role: given[role]} for role in _ROLES if given.get(role) is not None]
    return given if isinstance(given, list) else [given]


def _by_role(given: Any) -> Any:
    """Take a message in OpenAI's form too."""
    if isinstance(given, dict) and given.keys() == {"role", "content"} and isinstance(given["role"], str):
        return {given["role"]: given["content"]}
    return given


Conversation = Annotated[
    list[Annotated[Turn, short_for("column"), BeforeValidator(_by_role)]],
    Field(min_length=1),
    BeforeValidator(_as_turns),
]


def conversation_builder(turns: Conversation, columns: ColumnSchema) -> Callable[[Cells], list[Message]]:
    """Check the conversation, and return a function that gives its messages for a row."""
    parts = []
    for number, turn in enumerate(turns):
        with at(number):
            parts.append(_turn_builder(turn, columns))
    return lambda cells: [message for part in parts for message in part(cells)]


def _turn_builder(turn: Turn, columns: ColumnSchema) -> Callable[[Cells], list[Message]]:
    if name := turn.column:
        field = columns.field(name, "The conversation")
        return lambda cells: _messages_in(name, field.value_in(cells))
    role, text = next((role, text) for role, text in turn if text is not None)
    with at(role):
        render = columns.template(text, role)
    return lambda cells: [{"role": role, "content": render(cells)}]


def _messages_in(column: str, cell: Any) -> list[Message]:
    if cell in (None, "", [], "[]"):
        return []
    chat = conversation_in(column, cell)
    if chat.images:
        raise BadRequest(f"`{column}` has an image in a message; give it a column, and name that in `image`.")
    return chat.messages


class MessagesStep(RecipeStep):
    def __init__(self, turns: Conversation, context: BuildContext) -> None:
        self._messages = conversation_builder(turns, context.columns)
        if any(turn.column == "messages" for turn in turns):  # The conversation that it continues gives way.
            context.columns.types.pop("messages", None)
        context.columns.add("messages", [{"role": "string", "content": "string"}])

    def process_row(self, row: RecipeRow) -> StepOutput:
        return [row.with_cells({"messages": self._messages(row.cells)})]
