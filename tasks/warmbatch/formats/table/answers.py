"""The columns that a job adds to its table. They follow from the prompt spec and the model, never from the results."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from warmbatch.formats.table.columns import free_name
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.values.json_types import JsonType, arrow_type, conform, json_type_of_schema
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.result import Answer, Choice, Failure, RequestResult, Success

_VECTOR = "vector"
_BY_LABEL = "by label"  # It stands for a struct of the model's labels, or of the job's choices.
_FIRST_COLUMNS = {
    "generate": [("output", "string"), ("finish_reason", "string")],
    "embed": [("embedding", _VECTOR), ("finish_reason", "string")],
    "score": [("log_likelihood", "number"), ("is_greedy", "boolean")],
    "rerank": [("score", "number")],
    "classify": [("label", "string"), ("probabilities", _BY_LABEL)],
}


class AnswerColumn(NamedTuple):
    usual_name: str
    name: str  # It differs from the usual name if the table already has a column of that name.
    type: JsonType


class AnswerColumns:
    """The added columns in their order, and how a result fills them."""

    def __init__(
        self,
        spec: PromptSpec,
        taken_names: Sequence[str],
        *,
        dimensions: int | None = None,
        labels: Sequence[str] = (),
        has_reasoning: bool = False,
        names_models: bool = False,
    ) -> None:
        self._task = spec.task
        self._dimensions = spec.body.get("dimensions", dimensions)
        self._has_reasoning = has_reasoning and spec.task == "generate"
        self._is_chunked = spec.chunking is not None
        self._samples = spec.samples
        self._has_probabilities = spec.probabilities
        self._truncates = spec.truncate is not None
        self._names_models = names_models
        self._schema_type = None if spec.json_schema is None else json_type_of_schema(spec.json_schema)
        self.all: list[AnswerColumn] = []
        for usual_name, cell_type in self._columns():
            name = free_name(usual_name or "field", [*taken_names, *(column.name for column in self.all)])
            if spec.output_column and not self.all:
                name = spec.output_column
            if cell_type == _BY_LABEL:
                cell_type = dict.fromkeys(spec.choices or labels, "number")
            self.all.append(AnswerColumn(usual_name, name, cell_type))

    @property
    def leading(self) -> list[AnswerColumn]:
        """The columns that hold the answer itself, and the one for the error."""
        return self.all[: len(self._first_columns) + 1]

    @property
    def _first_columns(self) -> list[tuple[str, JsonType]]:
        columns: list[tuple[str, JsonType]] = [*_FIRST_COLUMNS[self._task]]
        if self._has_probabilities:
            columns.append(("probabilities", _BY_LABEL))
        if self._samples:
            columns.append(("sample", "integer"))
        return columns

    def _columns(self) -> list[tuple[str, JsonType]]:
        """Return each column's usual name and type. `rows` gives their values in the same order."""
        columns: list[tuple[str, JsonType]] = [*self._first_columns, ("error", "string")]
        columns += [("prompt_tokens", "integer"), ("completion_tokens", "integer")]
        if self._has_reasoning:
            columns.append(("reasoning", "string"))
        if self._is_chunked:
            columns += [("chunk", "integer"), ("chunk_text", "string")]
        if self._truncates:
            columns.append(("truncated", "boolean"))
        if self._schema_fields:
            columns += self._schema_fields.items()
        elif self._schema_type is not None:
            columns.append(("value", self._schema_type))
        if self._names_models:
            columns += [("model", "string"), ("weights", "string")]
        return columns

    @property
    def _schema_fields(self) -> dict[str, JsonType]:
        return self._schema_type if isinstance(self._schema_type, dict) else {}

    def rows(self, row_number: int, result: RequestResult, model: str, weights: str | None) -> list[list[Any]]:
        """Return the cells of an input row, or of each of its samples or chunks. A vector is still packed."""
        if isinstance(result, Failure):
            error = f"Row {row_number}: {result.message}"
            rows = [self._failure_cells(error, sample) for sample in range(self._samples or 1)]
        elif self._samples:
            rows = [self._success_cells(result, result.answers[0], sample) for sample in range(self._samples)]
        else:
            rows = [self._success_cells(result, answer, chunk) for chunk, answer in enumerate(result.answers)]
        model_cells = [model, weights] if self._names_models else []
        return [cells + [None] * (len(self.all) - len(cells) - len(model_cells)) + model_cells for cells in rows]

    def _failure_cells(self, error: str, sample: int) -> list[Any]:
        cells: list[Any] = [None] * len(self._first_columns)
        if self._samples:
            cells[-1] = sample
        return [*cells, error]

    def _success_cells(self, result: Success, answer: Answer, number: int) -> list[Any]:
        """`number` is that of the sample or the chunk."""
        choice = answer.choices[number] if answer.choices else None
        cells = [choice.text, choice.finish_reason] if choice else self._cells_without_text(answer)
        if self._has_probabilities:
            cells.append(answer.probabilities)
        if self._samples:
            cells.append(number)
        prompt_tokens = answer.chunk.prompt_tokens if answer.chunk else result.prompt_tokens
        cells += [None, prompt_tokens, choice.token_count if choice else result.completion_tokens]
        if self._has_reasoning:
            cells.append(choice.reasoning if choice else None)
        if answer.chunk:
            cells += [number, answer.chunk.text]
        if self._truncates:
            cells.append(result.truncated)
        if choice and self._schema_type is not None:
            cells += self._schema_cells(choice)
        return cells

    def _cells_without_text(self, answer: Answer) -> list[Any]:
        match self._task:
            case "score":
                return [answer.log_likelihood, answer.is_greedy]
            case "embed":
                return [answer.embedding, "stop"]
            case "rerank":
                return [answer.score]
            case _:
                return [answer.label, answer.probabilities]

    def _schema_cells(self, choice: Choice) -> list[Any]:
        value = None
        if choice.finish_reason == "stop":
            with suppress(BadRequest):  # It is nested more deeply than we read. The output column still has it.
                value = parse_json(choice.text)
        if not self._schema_fields:
            return [value]
        fields = value if isinstance(value, dict) else {}
        return [fields.get(name) for name in self._schema_fields]

    def as_arrow(self, column: AnswerColumn, cells: Sequence[Any]) -> pa.Array:
        if column.type != _VECTOR:
            return pa.array([conform(cell, column.type) for cell in cells], arrow_type(column.type))
        if not self._dimensions:  # No worker has seen the job, so nothing knows the size of its vectors.
            return pa.nulls(len(cells), pa.list_(pa.float32()))
        return vector_array(cells, self._dimensions)

    def as_python(self, column: AnswerColumn, cells: Sequence[Any]) -> Sequence[Any]:
        return [cell and array("f", cell).tolist() for cell in cells] if column.type == _VECTOR else cells


def vector_array(packed: Sequence[bytes | None], dimensions: int) -> pa.Array:
    """Return packed float32 vectors as an Arrow array of fixed-size lists. A missing vector is null."""
    gap = bytes(4 * dimensions)
    values = pa.py_buffer(b"".join(cell or gap for cell in packed))
    flat = pa.Array.from_buffers(pa.float32(), len(packed) * dimensions, [None, values])
    return pa.FixedSizeListArray.from_arrays(flat, dimensions, mask=pa.array([not cell for cell in packed], pa.bool_()))
