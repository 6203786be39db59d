"""A job's results as Python objects, for the client."""

import base64
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmbatch.jobs.export import result_lines
from warmbatch.jobs.outcomes import Lineage
from warmbatch.jobs.records import Job
from warmbatch.store.base import Store
from warmbatch.tables.columns import find_column


@dataclass(frozen=True)
class Result:
    """One row. It has a text, an embedding, tool calls in its line, or an error."""

    custom_id: str | None
    text: str | None  # Of its first choice.
    finish_reason: str | None
    error: str | None
    line: dict[str, Any] = field(repr=False)  # The whole OpenAI result line, or a table's whole row.
    embedding: list[float] | None = field(default=None, repr=False)  # Of its first text.


def read_results(store: Store, job: Job) -> Iterator[Result]:
    return _of_table(store, job) if job.question else map(_of_line, result_lines(store, job))


def _of_line(text: bytes) -> Result:
    line = msgspec.json.decode(text)
    body = line["response"]["body"] if line["response"] else line
    if error := body.get("error"):
        return Result(line["custom_id"], None, None, error["message"], line)
    if "data" in body:
        vector = body["data"][0]["embedding"]
        vector = array("f", base64.b64decode(vector)).tolist() if isinstance(vector, str) else vector
        return Result(line["custom_id"], None, "stop", None, line, vector)
    if "output" in body:
        texts = (item["content"][0]["text"] for item in body["output"] if item["type"] == "message")
        calls = any(item["type"] == "function_call" for item in body["output"])
        ending = "length" if body["incomplete_details"] else "tool_calls" if calls else "stop"
        return Result(line["custom_id"], next(texts, None), ending, None, line)
    choice = body["choices"][0]
    answer = choice["message"]["content"] if "message" in choice else choice["text"]
    return Result(line["custom_id"], answer, choice["finish_reason"], None, line)


def _of_table(store: Store, job: Job) -> Iterator[Result]:
    from warmbatch.jobs.stored_table import answered_table

    assert job.question
    with answered_table(store, Lineage(store, job)) as (writer, pieces, _):
        names, own, embeds = writer.names, writer.columns.names, job.question.embed is not None
        id_column = job.question.id_column and find_column(job.question.id_column, own, "--id-column")
        for cells in (row for piece in pieces for row in writer.plain_rows(piece)):
            row, (answer, ending, error) = dict(zip(names, cells, strict=True)), cells[len(own) : len(own) + 3]
            custom_id = None if not id_column or row[id_column] is None else str(row[id_column])
            yield Result(custom_id, None if embeds else answer, ending, error, row, answer if embeds else None)
