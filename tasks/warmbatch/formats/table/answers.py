"""The columns that a job adds to its table. They follow from the question and the model, never from the results."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from warmbatch.formats.table.columns import free_name
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.values.json_types import Shape, arrow_type, conform, shape_of_schema
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.result import Failure, RequestResult, Success

_VECTOR = "vector"
_TEXT = ("output", "string"), ("finish_reason", "string")
_EMBEDDING = ("embedding", _VECTOR), ("finish_reason", "string")
_SCORE = ("log_likelihood", "number"), ("is_greedy", "boolean")


class AnswerColumn(NamedTuple):
    role: str  # Its usual name.
    name: str
    shape: Shape


class AnswerColumns:
    def __init__(
        self,
        question: PromptSpec,
        taken: Sequence[str],
        dimensions: int | None,
        has_reasoning: bool,
        names_models: bool = False,
    ) -> None:
        self._scores = question.score is not None
        self._embeds, self._dimensions = question.embed is not None, question.body.get("dimensions", dimensions)
        self._has_reasoning, self._truncates = (
            has_reasoning and not self._embeds and not self._scores,
            question.truncate is not None,
        )
        schema = question.json_schema
        self._shape = None if schema is None else shape_of_schema(schema)
        shapes: list[tuple[str, Shape]] = [
            *(_SCORE if self._scores else _EMBEDDING if self._embeds else _TEXT),
            ("error", "string"),
            *[("prompt_tokens", "integer"), ("completion_tokens", "integer")],
            *[("reasoning", "string")] * self._has_reasoning,
            *[("truncated", "boolean")] * self._truncates,
        ]
        if self._shape is not None:
            shapes += self._shape.items() if self._has_fields else [("value", self._shape)]
        shapes += [("model", "string"), ("weights", "string")] * names_models
        self.all: list[AnswerColumn] = []
        for role, shape in shapes:
            name = free_name(role or "field", [*taken, *(column.name for column in self.all)])
            self.all.append(AnswerColumn(role, name, shape))

    @property
    def _has_fields(self) -> bool:
        return isinstance(self._shape, dict) and bool(self._shape)

    def cells(self, number: int, result: RequestResult) -> list[Any]:
        """A vector is packed float32 here. The columns that name a model are left empty."""
        cells = [None, None, f"Row {number}: {result.message}"] if isinstance(result, Failure) else self._of(result)
        return cells + [None] * (len(self.all) - len(cells))

    def _of(self, result: Success) -> list[Any]:
        (answer,) = result.answers
        choice = answer.choices[0] if answer.choices else None
        cells: list[Any] = [choice.text, choice.finish_reason] if choice else [answer.embedding, "stop"]
        cells = [answer.log_likelihood, answer.is_greedy] if self._scores else cells
        cells += [None, result.prompt_tokens, result.completion_tokens]
        cells += [choice and choice.reasoning] * self._has_reasoning + [result.truncated] * self._truncates
        if self._shape is None or choice is None:
            return cells
        value = None
        if choice.finish_reason == "stop":
            with suppress(BadRequest):  # Nested more deeply than we read. The text has it.
                value = parse_json(choice.text)
        fields = value if isinstance(value, dict) else {}
        return cells + ([fields.get(name) for name in self._shape] if self._has_fields else [value])

    def typed(self, column: AnswerColumn, cells: Sequence[Any]) -> pa.Array:
        if column.shape != _VECTOR:
            return pa.array([conform(cell, column.shape) for cell in cells], arrow_type(column.shape))
        if not self._dimensions:  # No worker has seen the job, so nothing knows their size.
            return pa.nulls(len(cells), pa.list_(pa.float32()))
        return vector_array(cells, self._dimensions)

    def plain(self, column: AnswerColumn, cells: Sequence[Any]) -> Sequence[Any]:
        return [cell and array("f", cell).tolist() for cell in cells] if column.shape == _VECTOR else cells


def vector_array(packed: Sequence[bytes | None], dimensions: int) -> pa.Array:
    gap = bytes(4 * dimensions)
    values = pa.py_buffer(b"".join(cell or gap for cell in packed))
    flat = pa.Array.from_buffers(pa.float32(), len(packed) * dimensions, [None, values])
    return pa.FixedSizeListArray.from_arrays(flat, dimensions, mask=pa.array([not cell for cell in packed], pa.bool_()))
