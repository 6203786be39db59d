"""A job's results as Python objects, for the client."""

import base64
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from warmbatch.formats.table.columns import find_column
from warmbatch.formats.table.prompt_spec import MODEL_COLUMN
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.results.export import result_lines
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.storage.store.base import Store


@dataclass(frozen=True)
class Result:
    """One row. It has a text, an embedding, a log-likelihood, tool calls in its line, or an error."""

    custom_id: str | None
    text: str | None  # Of its first choice.
    finish_reason: str | None
    error: str | None
    line: dict[str, Any] = field(repr=False)  # The whole OpenAI result line, or a table's whole row.
    embedding: list[float] | None = field(default=None, repr=False)  # Of its first text.
    log_likelihood: float | None = None  # Of a table's --score column.
    weights: str | None = field(default=None, repr=False)  # The version of those that answered, and any variant.


def read_results(store: Store, job: JobRecord) -> Iterator[Result]:
    return _of_table(store, job) if job.question else map(_of_line, result_lines(store, job))


def _of_line(text: bytes) -> Result:
    line = msgspec.json.decode(text)
    body = line["response"]["body"] if line["response"] else line
    if error := body.get("error"):
        return Result(line["custom_id"], None, None, error["message"], line)
    answered = partial(Result, line["custom_id"], error=None, line=line, weights=body.get("system_fingerprint"))
    if "data" in body:
        vector = body["data"][0]["embedding"]
        vector = array("f", base64.b64decode(vector)).tolist() if isinstance(vector, str) else vector
        return answered(None, "stop", embedding=vector)
    if "output" in body:
        texts = (item["content"][0]["text"] for item in body["output"] if item["type"] == "message")
        calls = any(item["type"] == "function_call" for item in body["output"])
        ending = "length" if body["incomplete_details"] else "tool_calls" if calls else "stop"
        return answered(next(texts, None), ending)
    choice = body["choices"][0]
    answer = choice["message"]["content"] if "message" in choice else choice["text"]
    return answered(answer, choice["finish_reason"])


def _of_table(store: Store, job: JobRecord) -> Iterator[Result]:
    from warmbatch.jobs.results.stored_table import answered_table

    question = job.question
    assert question
    with answered_table(store, [lineage := RetryChain(store, job)]) as (writer, pieces, _):
        names, own = writer.names, writer.columns.names
        id_column = question.id_column and find_column(question.id_column, own, "--id-column")
        model_column = find_column(MODEL_COLUMN, own, "--adapter") if question.adapters else None
        for cells in (row for piece in pieces for row in writer.plain_rows(piece)):
            row, (answer, ending, error) = dict(zip(names, cells, strict=True)), cells[len(own) : len(own) + 3]
            custom_id = None if not id_column or row[id_column] is None else str(row[id_column])
            adapter = str(row[model_column]) if model_column else ""
            weights = lineage.pin.weights(adapter) if lineage.pin and not error else None
            answered = partial(Result, custom_id, error=error, line=row, weights=weights)
            if question.score:
                yield answered(None, None if error else "stop", log_likelihood=answer)
            else:
                yield answered(None, ending, embedding=answer) if question.embed else answered(answer, ending)
