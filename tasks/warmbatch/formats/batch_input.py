"""Reads an OpenAI Batch file into rows. A line that is wrong becomes a row that has failed."""

import difflib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeVar

import xxhash
from pydantic import ValidationError

from warmbatch.formats.bodies import HARMLESS, NEUTRAL, Body, ChatBody, CompletionBody, EmbeddingBody
from warmbatch.formats.json_text import parse_json
from warmbatch.formats.lines import MAX_LINE_CHARACTERS, Line, LineFile
from warmbatch.formats.row import Row
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.result import Failure
from warmbatch_worker.settings import Task

log = logging.getLogger(__name__)

_LINES_TO_GLANCE_AT = 100
_ENDPOINTS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
}
_REMEDIES = {
    r"response_format\.json_schema\..*": "put the schema under `json_schema.schema`.",
    r"tools\[\d+\]\.\w+": "put the name and the parameters under `function`.",
    "functions|function_call": "use `tools` and `tool_choice`.",
}

Kind = TypeVar("Kind", bound=Body)


def choose_model(file: LineFile, chosen: str | None) -> str:
    check_is_batch(file)
    in_rows = named_model(file, within_lines=_LINES_TO_GLANCE_AT if chosen else None)
    if not (name := chosen or in_rows):
        raise Refused(f"No row of {file.name} names a model; pass --model.")
    if in_rows not in (None, name):
        log.info(f"Rows name the model {in_rows}; --model answers them with {name}.")
    return name


def check_is_batch(file: LineFile) -> None:
    """Refuse a file that holds no request at all, sound or not."""
    first: Row | None = None
    for row, _ in _read(file.lines(), seed=0):
        if row.custom_id is not None:
            return
        first = first or row
    if first is None:
        raise Refused(f"The input {file.name} is empty; give a file with one request on each line.")
    assert first.failure
    raise Refused(
        f"{file.name} is not an OpenAI Batch file, where each line is a JSON object with custom_id, method, url and "
        f"body (line {first.line}: {first.failure.message.rstrip('.')}). If it is a table, add --prompt or --embed."
    )


def named_model(file: LineFile, within_lines: int | None = None) -> str | None:
    """The model of the first sound row that names one, else that of a broken row, which deserves its error line."""
    sound = (model for _, model in _read(islice(file.lines(), within_lines), seed=0))
    broken = (_salvage(line, "body", "model") for line in islice(file.lines(), within_lines))
    return next(filter(None, chain(sound, broken)), None)


def task_of(file: LineFile) -> Task:
    """What all of the first rows ask for."""
    rows = (row for row, _ in _read(islice(file.lines(), _LINES_TO_GLANCE_AT), seed=0))
    embeds = {bool(row.request.embedding) for row in rows if row.request}
    return "auto" if len(embeds) != 1 else "embed" if embeds.pop() else "generate"


def read_rows(file: LineFile, seed: int, only_model: str | None, offset: int = 0) -> Iterator[Row]:
    """With `only_model`, a row that names another refuses the file."""
    for row, model in _read(islice(file.lines(), offset, None), seed):
        if only_model and model and model != only_model:
            raise Refused(
                f"Line {row.line} names the model {model!r} and earlier lines name {only_model!r}; split the file, or "
                "pass --model to answer every row with one model."
            )
        yield row


def _read(lines: Iterable[Line], seed: int) -> Iterator[tuple[Row, str | None]]:
    for index, line in enumerate(lines):
        try:
            custom_id, body = _parse(line)
            request = body.request(default_seed=xxhash.xxh3_64_intdigest(custom_id.encode(), seed=seed % 2**64))
        except BadRequest as error:
            yield Row(index, line.number, _salvage(line, "custom_id"), failure=Failure.of(error)), None
        else:
            yield Row(index, line.number, custom_id, request), body.model


def _parse(line: Line) -> tuple[str, Body]:
    if line.text is None:
        raise BadRequest(
            f"The line is longer than {MAX_LINE_CHARACTERS:,} characters; shorten it.", code="line_too_long"
        )
    match parse_json(line.text):
        case dict() as fields:
            custom_id, url, body = fields.get("custom_id"), fields.get("url"), fields.get("body")
        case _:
            raise BadRequest("The line must be one JSON object, not a list or a value.", code="invalid_json_line")
    if absent := next((name for name in ("custom_id", "url", "body") if fields.get(name) is None), None):
        raise _missing(absent)
    if not isinstance(custom_id, str) or not custom_id:
        raise BadRequest("`custom_id` must be a string that is not empty.", "custom_id")
    if fields.get("method", "POST") != "POST":
        raise BadRequest('`method` must be "POST".', "method")
    if not isinstance(url, str) or url not in _ENDPOINTS:
        raise BadRequest(
            f"`url` must be one of {', '.join(_ENDPOINTS)}, not {_shown(url)}.", "url", "unsupported_value"
        )
    if not isinstance(body, dict):
        raise BadRequest("`body` must be a JSON object.", "body")
    kind = _ENDPOINTS[url]
    if len(fields) > 3 and (strays := fields.keys() & kind.__pydantic_fields__.keys()):
        raise BadRequest(f"`{min(strays)}` belongs inside `body`; move it there.", min(strays))
    return custom_id, check_body(kind, body)


def check_body(kind: type[Kind], body: dict[str, Any]) -> Kind:
    known = kind.__pydantic_fields__
    asked = {
        name: value
        for name, value in body.items()
        if value is not None and name not in HARMLESS and (name in known or value not in NEUTRAL.get(name, ()))
    }
    try:
        return kind.model_validate(asked)
    except ValidationError as error:
        raise _explain(error, kind) from None


def _explain(error: ValidationError, kind: type[Body]) -> BadRequest:
    problems = error.errors(include_url=False)
    # An unknown field is often the misspelling of one that is then reported missing.
    problem = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"] if step != "[key]")
    field = "".join(steps)[1:100]
    if problem["type"] == "missing":
        return _missing(field)
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(field, kind.model_fields, n=1, cutoff=0.85)
        remedy = f"did you mean `{near[0]}`?" if near else "remove it."
        remedy = next((text for start, text in _REMEDIES.items() if re.fullmatch(start, field)), remedy)
        return BadRequest(f"`{field}` is not supported; {remedy}", field, "unsupported_parameter")
    rule = "should be a JSON object" if problem["type"] == "model_type" else problem["msg"].partition(" ")[2]
    rule = rule.partition(" after validation")[0]
    return BadRequest(f"`{field}` {rule}, but is {_shown(problem['input'])}.", field)


def _missing(field: str) -> BadRequest:
    return BadRequest(f"`{field}` is missing; add it.", field, "missing_required_parameter")


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."


def _salvage(line: Line, *path: str) -> str | None:
    """A string from a line that was turned down, if the more lenient parser finds it."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        value = json.loads(line.text or "", strict=False)
        for key in path:
            value = value[key]
        return str.encode(value).decode() or None
    return None
